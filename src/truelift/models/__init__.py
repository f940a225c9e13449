"""Methods that learn the cells from a log, and the fitted model that they give."""

"""Numbers, dates and labels, as people type them."""

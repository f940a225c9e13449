"""Tables in and out, column roles, feature encoding and the checks before fitting."""

"""A log's strata, and whether to believe the assumptions and the model."""

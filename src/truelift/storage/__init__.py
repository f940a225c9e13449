"""Model and policy files."""

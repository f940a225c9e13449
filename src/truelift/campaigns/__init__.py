"""A log's columns and their roles: what each row was sent, and what it did."""

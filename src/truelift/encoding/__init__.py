"""A log as the whole numbers that models learn from, with each row's fold."""

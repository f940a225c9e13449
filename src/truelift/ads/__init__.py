"""The ad paper's workflow: prices and ranked ads."""

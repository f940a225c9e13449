"""The ad paper's workflow: from events to a log, then prices and ranked ads."""

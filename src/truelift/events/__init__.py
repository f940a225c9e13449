"""From timestamped events to a campaign log, and to features."""

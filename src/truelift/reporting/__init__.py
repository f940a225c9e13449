"""A plain summary of a campaign, then charts and a page over it."""

"""A plan as a few rules that people can read, and as SQL."""

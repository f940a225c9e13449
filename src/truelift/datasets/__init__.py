"""Simulated campaigns with known truth, and loaders for public data."""

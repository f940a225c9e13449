"""Refusals of logs that would give a confident wrong answer."""

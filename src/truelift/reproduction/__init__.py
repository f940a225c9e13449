"""The incentive paper's experiments."""

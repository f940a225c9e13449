"""A policy as a live service, which keeps its limits in a ledger."""

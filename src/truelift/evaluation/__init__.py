"""What the log can prove: doubly robust estimates from held-out rows, with intervals."""

"""The weekly loop: promises set against what was delivered, and the log for the next fit."""

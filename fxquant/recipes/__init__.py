"""Which passes a config stands for, and in what order."""

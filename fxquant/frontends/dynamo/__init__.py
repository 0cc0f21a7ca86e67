"""From the graphs that torch.compile hands to a backend, to programs."""

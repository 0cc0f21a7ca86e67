"""Outputs on disk, saved or exported: whose files they are, what goes beside them, and how they are replaced."""

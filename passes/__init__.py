"""Graph transformations, one a file. No pass imports another."""

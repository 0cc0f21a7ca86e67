"""A program inside a copy of the module that it was traced from, whose methods, attributes and children still work."""

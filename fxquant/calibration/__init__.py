"""Feeding data through a program."""

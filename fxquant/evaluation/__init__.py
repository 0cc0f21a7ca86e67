"""Scoring a model: its quality beside its float model's, its size and speed, and lm-eval's tasks."""

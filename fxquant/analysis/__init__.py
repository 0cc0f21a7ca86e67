"""Read-only questions about dataflow."""

"""What the formats of Hugging Face checkpoints share: their rules, their contents, their folder and their check."""

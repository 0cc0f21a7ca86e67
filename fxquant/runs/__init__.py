"""What long runs need: weights on disk, checkpoints, and several processes."""

"""From a model's files to a checkpoint, without building the model."""

"""A model on its way from `prepare` to `convert`."""

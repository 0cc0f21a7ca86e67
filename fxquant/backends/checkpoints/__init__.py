"""Hugging Face folders with quantized weights: compressed-tensors and Quark checkpoints."""

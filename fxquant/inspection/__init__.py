"""What was quantized, how, and at what cost."""

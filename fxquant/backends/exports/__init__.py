"""What the exports share: the flow that writes them, and the means to check them."""

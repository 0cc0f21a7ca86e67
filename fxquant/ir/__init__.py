"""The program, our operators, pattern matching and the pass runner."""

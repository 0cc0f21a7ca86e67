"""From a frozen program to kernels and files."""

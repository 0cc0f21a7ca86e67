"""Native CPU kernels: their C sources, how they are built, and checked calls into them."""

"""Tensors only, no graphs: formats, grids, packing, observers and solvers."""

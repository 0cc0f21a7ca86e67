"""Choosing the codes of layers that share an input, from their moments. Importing a solver registers it."""

from fxquant.calibration.solvers import gptq, learning, refit

__all__ = ["gptq", "learning", "refit"]

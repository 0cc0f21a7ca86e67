"""Eager mode, for models that cannot be traced.

Each layer becomes a program of one operator, so the passes, solvers and kernels are those of graph mode.
This package only finds the layers, swaps them in, and brings them their calibration inputs.
"""

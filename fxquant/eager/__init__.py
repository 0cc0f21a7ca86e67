"""Eager mode, for models that cannot be traced.

The plan is the whole model's, and each layer becomes a program of one operator, so the rules, passes, solvers and
kernels are those of graph mode. This package only swaps the layers in, and brings them their calibration inputs.
"""

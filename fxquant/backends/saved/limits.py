"""What a saved model may hold, in all its regions together. docs/saved-format.md states the same figures."""

DESCRIPTION_BYTES = 128 << 20
NESTING = 48  # of JSON arrays and objects
NODES = 200_000
RANK = 16
PROBES = 32
GUARD_TERMS = 100_000  # in all guards, which each call evaluates
ROTATION_SIGNS = 1 << 24  # in a recorded rotation, and drawn before it
ELEMENTS = 1 << 40  # in one tensor, at the probe sizes
PIECES = 1 << 16  # from one split
# Some operators can be typed only by running them. Their inputs are then real, so they must be small.
RUN_ELEMENTS = 1 << 28
CONFIG_COUNT = 1 << 20  # layers or labels in a transformers config, which builds a list of each

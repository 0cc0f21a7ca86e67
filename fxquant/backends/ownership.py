"""Moved."""

from fxquant.backends.files.ownership import *  # noqa: F403

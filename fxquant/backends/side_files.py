"""Moved."""

from fxquant.backends.files.side_files import *  # noqa: F403

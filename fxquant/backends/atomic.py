"""Moved."""

from fxquant.backends.files.atomic import *  # noqa: F403

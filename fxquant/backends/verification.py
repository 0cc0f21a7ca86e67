"""Moved."""

from fxquant.backends.exports.verification import *  # noqa: F403

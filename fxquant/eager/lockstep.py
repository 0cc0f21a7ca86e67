"""Running many calls of a model side by side, so that each layer can be solved once all its inputs are known.

Python code cannot be paused in the middle except on a thread of its own. Only one thread runs at a time,
in a fixed order, so the model needs no locks and the results are reproducible.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

_current = threading.local()


class _Abandoned(BaseException):
    pass


class Coroutine:
    """One call of the model. While it is not finished, `waiting` is what it passed to `pause`."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.waiting: Any = None
        self._reply: Any = None
        self._error: BaseException | None = None
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], Any]) -> None:
        _current.call = self
        try:
            self._wait()
            with torch.no_grad():
                function()
        except BaseException as error:
            self._error = error
        self.waiting = None
        self._has_stopped.release()

    def _wait(self) -> Any:
        self._may_run.acquire()
        if self._reply is _Abandoned:
            raise _Abandoned
        return self._reply

    def resume(self, reply: Any = None) -> None:
        """Runs the call until it pauses again or ends. `pause` returns `reply`."""
        self._reply = reply
        self._may_run.release()
        self._has_stopped.acquire()
        if self._error is not None:
            raise self._error

    def abandon(self) -> None:
        self._reply = _Abandoned
        self._may_run.release()
        self._thread.join()


def pause(value: Any) -> Any:
    call: Coroutine = _current.call
    call.waiting = value
    call._has_stopped.release()
    return call._wait()

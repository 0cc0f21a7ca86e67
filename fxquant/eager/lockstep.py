import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Place = TypeVar("Place")
Compute = Callable[[Tensor], Tensor]

_current = threading.local()


class _Abandoned(BaseException):
    pass


class Coroutine(Generic[Place]):
    """One call of the model. While it is not finished, `waiting` is what it passed to `pause`."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.waiting: tuple[Place, Tensor] | None = None
        self._reply: Compute | None = None  # None abandons the call
        self._error: BaseException | None = None
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], object]) -> None:
        _current.call = self
        try:
            self._wait()
            with torch.no_grad():
                function()
        except BaseException as error:
            self._error = error
        self.waiting = None
        self._has_stopped.release()

    def _wait(self) -> Compute:
        self._may_run.acquire()
        if self._reply is None:
            raise _Abandoned
        return self._reply

    def input_at(self, place: Place) -> Tensor | None:
        return self.waiting[1] if self.waiting and self.waiting[0] is place else None

    def resume(self, reply: Compute = Tensor.clone) -> None:
        """Runs the call until it pauses again or ends. `reply` computes what `pause` returns."""
        self._reply = reply
        self._may_run.release()
        self._has_stopped.acquire()
        if self._error is not None:
            raise self._error

    def abandon(self) -> None:
        self._reply = None
        self._may_run.release()
        self._thread.join()


def pause(place: object, x: Tensor) -> Tensor:
    call: Coroutine[object] = _current.call
    call.waiting = (place, x)
    call._has_stopped.release()
    return call._wait()(x)

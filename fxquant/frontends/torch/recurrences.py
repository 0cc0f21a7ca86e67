"""Our operators in place of a model's recurrences, whose loops tracing would unroll for one length."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn
from unittest import mock

from torch import fx, nn

from fxquant.compat import torch_api
from fxquant.compat.transformers_recurrences import ADAPTERS
from fxquant.errors import CaptureError, first_line
from fxquant.frontends.torch import rnns
from fxquant.ir import ops
from fxquant.ir.interpreter import relative_error
from fxquant.ir.ops import aten
from fxquant.ir.pattern import Op, match
from fxquant.ir.program import Program, argument, set_argument
from fxquant.ir.signature import State

Function = Callable[..., object]

_TOLERANCE = 1e-4


@contextlib.contextmanager
def substituted(model: nn.Module) -> Iterator[None]:
    """Meanwhile this thread's calls of the model use our operators. Other threads get the original functions."""
    with torch_api.tracing_lock(), contextlib.ExitStack() as stack:
        for owner, name, ours in _substitutes(model):
            stack.enter_context(mock.patch.object(owner, name, _in_this_thread(ours, getattr(owner, name))))
        yield


def are_known(model: nn.Module) -> bool:
    """Whether the model's code has a function that we would replace."""
    return any(_substitutes(model))


def _substitutes(model: nn.Module) -> Iterator[tuple[object, str, Function]]:
    """Each with the place and the name of its original."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    if nn.RNNBase in classes:
        yield from ((torch_api.RNN_FUNCTIONS, name, ours) for name, ours in rnns.SUBSTITUTES.items())
    for file in {sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}:
        for name in ADAPTERS.keys() & vars(file):
            # transformers wraps the plain function in a choice of kernels for other devices.
            yield file, name, _checked(name, inspect.unwrap(getattr(file, name)))


def _in_this_thread(ours: Function, original: Function) -> Function:
    thread = threading.get_ident()

    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        return (ours if threading.get_ident() == thread else original)(*args, **kwargs)

    return call


@functools.cache
def _checked(name: str, original: Function) -> Function:
    """Our function, if it gives the original's results. Otherwise one that refuses to be traced."""
    adapter = ADAPTERS[name]
    ours = functools.partial(adapter.function, getattr(ops, adapter.recurrence))
    try:
        distance = relative_error(*(torch_api.tensors_in(f(**adapter.trial())) for f in (ours, original)))
    except Exception as error:
        objection = f"a trial call fails: {first_line(error)}"
    else:
        if distance <= _TOLERANCE:
            return ours
        objection = f"their results differ by {distance:.2g}"

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise CaptureError(
            f"The model's {name} is not the recurrence that fxquant knows by that name ({objection}), and a "
            "graph cannot hold its loop. Use QuantizationMode.eager_mode."
        )

    return refuse


def resume_scans(program: Program) -> set[State]:
    """Makes the scans that start from zeros at every call go on from their last state, and returns those states.

    Such a model reads its state only in a step of one token, which is not the path that is traced.
    """
    resumed = set()
    for state, past, present in program.states:
        scans = _scans_behind(present)
        if not scans or any(argument(scan, "state").target is not aten.new_zeros.default for scan in scans):
            continue
        for index, scan in enumerate(scans):
            start = past
            if present.target is aten.stack.default:
                start = program.insert_before(scan, aten.select.int, past, argument(present, "dim"), index)
            set_argument(scan, "state", program.insert_before(scan, aten.unsqueeze.default, start, 2))
        resumed.add(state)
    program.prune()
    return resumed


def _scans_behind(present: fx.Node) -> list[fx.Node]:
    """Those whose last states make up this one."""
    parts = argument(present, "tensors") if present.target is aten.stack.default else [present]
    last_state = Op(aten.squeeze.dim, Op(operator.getitem, Op(ops.selective_scan, name="scan"), 1))
    found = [match(last_state, part) for part in parts]
    return [entry["scan"] for entry in found if entry] if all(found) else []

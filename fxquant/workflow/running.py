"""Where a conversion keeps its checkpoints, and which processes share it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata

import torch

from fxquant.errors import ConfigError
from fxquant.ir.layers import plan_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.runs.distributed import Distributed, World, join
from fxquant.runs.paging import Scratch
from fxquant.runs.resume import check_same_work, digest
from fxquant.runs.workspace import Workspace


@dataclass(frozen=True)
class Run:
    # A `Workspace` is one that the caller holds already, for longer than the conversion.
    work_dir: str | os.PathLike[str] | Workspace | None = None
    distributed: Distributed = False
    part: str = ""  # of a model whose parts are converted in turn, each with its own checkpoints

    @property
    def is_plain(self) -> bool:
        return self.work_dir is None and not self.distributed

    def scratch(self) -> Scratch:
        if self.work_dir is None:
            return Scratch()
        workspace = self.work_dir if isinstance(self.work_dir, Workspace) else Workspace(self.work_dir)
        return Scratch(workspace.scratch)

    def world(self, device: torch.device) -> World:
        if isinstance(self.work_dir, Workspace):
            return self.work_dir.world
        return join(self.distributed, device)

    def check(self, program: Program) -> None:
        """Refuses, before the long work, what cannot be shared or checkpointed."""
        if self.is_plain:
            return
        for plan in map(plan_of, program.graph.nodes):
            for quantizer in filter(None, (*plan.inputs, plan.output)):
                if not quantizer.observer_cls.can_merge():
                    raise ConfigError(
                        f"work_dir and distributed need {quantizer.observer_cls.__name__} to define state() "
                        "and merge(). Add them, or run in one process without checkpoints."
                    )

    @contextlib.contextmanager
    def started(self, program: Program, context: Context, steps: Sequence[Pass]) -> Iterator[Context]:
        """The context, with the processes that share the work and the log to resume from."""
        if self.is_plain:
            yield context
            return
        with contextlib.ExitStack() as stack:
            workspace, world = self.work_dir, self.world(context.device)
            if workspace is not None and not isinstance(workspace, Workspace):
                workspace = stack.enter_context(Workspace(workspace, world))
            identity = _identity(program, context, steps)
            check_same_work(world, identity | {"kind of device": context.device.type})
            resume = workspace.open_resume_log(identity, self.part) if workspace else context.resume
            yield dataclasses.replace(context, world=world, resume=resume)


def _identity(program: Program, context: Context, steps: Sequence[Pass]) -> dict[str, str]:
    """Every byte of the weights counts: a fine-tuned model may differ from its base in a single layer."""
    calls = (f"{node.name} {node.op} {node.args}" for node in program.graph.nodes)
    batches = itertools.chain(context.batches, context.held_out, context.float_batches or ())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        weights = list(pool.map(digest, ([weight] for weight in program.weights.values())))
    return {
        "model": digest(itertools.chain(calls, weights)),
        "config": digest([json.dumps(context.config.to_dict(), sort_keys=True), *map(repr, steps)]),
        "data set": digest(tensor for inputs in batches for tensor in inputs),
        "software version": f"fxquant {metadata.version('fxquant')}, torch {torch.__version__}",
    }

"""A model of regions between `prepare` and `convert`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxquant.backends.files import side_files
from fxquant.calibration import validation
from fxquant.calibration.observing import needs_data
from fxquant.calibration.storage import Batches, Store
from fxquant.calibration.streams import held_out_indices
from fxquant.compat.torch_api import tree_map_only
from fxquant.errors import DataError, InputError, first_line
from fxquant.ir import losses
from fxquant.ir.annotations import is_inside
from fxquant.ir.interpreter import run_program
from fxquant.ir.program import Carried, Event, Program
from fxquant.ir.runner import AfterPass, Context, Forward, announce, run_passes
from fxquant.ir.table import LayerTable
from fxquant.models import as_module, hugging_face
from fxquant.models.float_model import attributes_kept
from fxquant.models.module_calls import Arguments
from fxquant.recipes.pipeline import pipeline
from fxquant.regions.account import Account, localize
from fxquant.regions.module import RegionModel, host_of, regions_of, runs_of, set_compute, with_runs
from fxquant.regions.remembering import Results
from fxquant.runs import memory
from fxquant.runs.progress import progress
from fxquant.workflow.parts import are_same_samples, restore_ties
from fxquant.workflow.prepared import Prepared
from fxquant.workflow.recording import Compute, Recording
from fxquant.workflow.running import Run

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The model is run once for each region, on what the earlier ones have become. Past this many, neighbours share a
# run and each is validated on its own outputs, so that the time grows with the model and not with its square.
_MOST_TURNS = 12


class _Enough(BaseException):
    """Ends a run of the model. No handler in its code catches it."""


class PreparedRegions(Recording):
    model: RegionModel
    untouched: RegionModel

    def __init__(
        self,
        model: RegionModel,
        parts: Mapping[str, Prepared],
        canonical: Mapping[str, Program],
        table: LayerTable,
        account: Account,
        run: Run,
        towers: Sequence[str],
    ) -> None:
        """`model` runs its regions in float. Both mappings are by the regions' paths, in the order of their calls.

        The results of the modules at the paths `towers` may be used again.
        """
        super().__init__(model, account.config, run)
        self.parts, self.canonical, self.table, self.account = parts, canonical, table, account
        self.towers, self.results = towers, Results()
        self.counts: dict[int, Counter[str]] = {}  # for each batch, the calls of each region
        self.replaced: dict[str, bool] = {}  # the regions that `computing` holds, and whether each is final
        # The user's own calls may leave data in the model's buffers and attributes. The result comes from this copy.
        shared: list[object] = [*model.parameters(), *runs_of(model).values()]
        shared += filter(None, [getattr(model, "generation_config", None)])  # on which the user sets defaults
        vars(self)["untouched"] = copy.deepcopy(model, {id(part): part for part in shared})

    @property
    def compute_device(self) -> torch.device:
        return next(iter(self.parts.values())).compute_device

    @property
    def uses_data(self) -> bool:
        return any(part.uses_data for part in self.parts.values())

    @property
    def needs_data(self) -> bool:
        return any(part.needs_data for part in self.parts.values())

    @property
    def carried(self) -> Carried:
        return host_of(self.model).program.carried

    def carry(self, carried: Carried) -> None:
        host_of(self.model).program.carried = carried

    def source_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return side_files.tokenizer_of(host_of(self.model).program, None)

    def convert(self, device: torch.device, after_pass: AfterPass | None) -> RegionModel:
        try:
            return self._converted(device, after_pass)
        finally:
            self.results, self.counts = Results(), {}

    def _converted(self, device: torch.device, after_pass: AfterPass | None) -> RegionModel:
        has_data = len(self.batches) > 0 and self.uses_data
        self.limits, notes = self.stray_limits() if has_data else ({}, self.notes)
        frozen = self._frozen(device, after_pass, has_data=has_data)
        measured = losses.pooled(own.metadata.losses for own in frozen.values())
        if has_data and all(part.pipeline.only_quantizes for part in self.parts.values()):
            measured |= self.accept(self.parts, frozen, self.computing)
        localize(frozen)
        announce(
            e for path, own in frozen.items() for e in own.events if e not in self.parts[path].source.events
        )
        restore_ties(frozen.values(), {entry.name for entry in self.table.layers if entry.is_tied})
        host = host_of(self.model)
        program = host.program.copy()
        program.events += [*self.account.costs(has_data=has_data), *notes]
        program.metadata.config, program.metadata.losses = self.quantization_config.to_dict(), measured
        runs = {path: as_module(own) for path, own in frozen.items()}
        return with_runs(self.untouched, runs, dataclasses.replace(host, program=program))

    def _frozen(
        self, device: torch.device, after_pass: AfterPass | None, *, has_data: bool
    ) -> dict[str, Program]:
        paths, frozen = list(self.parts), dict[str, Program]()
        size = math.ceil(len(paths) / _MOST_TURNS)
        is_validated = has_data and size == 1 and self.quantization_config.algo_config == "auto"
        held = held_out_indices(len(self.batches)) if is_validated else []
        fitted = [index for index in range(len(self.batches)) if index not in held]
        error = _ModelError(self, held or fitted[:1]) if is_validated else None
        for start in progress(range(0, len(paths), size), "Converting regions"):
            turn = paths[start : start + size]
            learning = [path for path in turn if has_data and self.parts[path].uses_data]
            inputs, held_out = (self._inputs(learning, indices, frozen, device) for indices in (fitted, held))
            solving = [path for path in learning if frozen and self.parts[path].pipeline.replays_data]
            floats = self._inputs(solving, [*fitted, *held], {}, device)
            for path in turn:
                if path not in learning:
                    frozen[path] = self.parts[path].finish(device, after_pass, announces=False)
                    continue
                is_aligned = path in floats and _line_up(floats[path], inputs[path], held_out[path])
                part = self._calibrated(path, inputs[path], device)
                frozen[path] = part.finish(
                    device,
                    after_pass,
                    floats[path] if is_aligned else None,
                    held_out=held_out[path],
                    model_error=functools.partial(error.measure, path) if error else None,
                    announces=False,
                )
                part.forget()
        return frozen

    def outputs_for(self, index: int) -> list[object]:
        try:
            return self.outputs(self.call(index))
        except (InputError, TypeError, RuntimeError, IndexError) as error:
            problem = error if isinstance(error, InputError) else first_line(error)
            raise DataError(f"Calibration batch {self.batches.number(index)}: {problem}") from error

    def outputs(self, call: Arguments) -> list[object]:
        with attributes_kept(self.model):
            for tower in self.towers:
                replaced = {path: final for path, final in self.replaced.items() if is_inside(path, [tower])}
                if all(replaced.values()):
                    self.results.attach(self.model.get_submodule(tower), tuple(replaced))
            return super().outputs(call)

    @contextlib.contextmanager
    def computing(
        self, compute: Compute[str], paths: Sequence[str] | None = None, final: Collection[str] = ()
    ) -> Iterator[None]:
        """In this context `compute` gives the outputs of the graphs of these regions, or of all.

        For those in `final` it only runs their frozen programs.
        """
        regions = regions_of(self.model)
        self.replaced = {path: path in final for path in (regions if paths is None else paths)}
        for path in self.replaced:
            set_compute(regions[path], functools.partial(compute, path))
        try:
            yield
        finally:
            self.replaced = {}
            for region in regions.values():
                set_compute(region, None)

    def _inputs(
        self,
        paths: Sequence[str],
        indices: Sequence[int],
        frozen: Mapping[str, Program],
        device: torch.device,
    ) -> dict[str, Batches]:
        record = functools.partial(self._recorded, paths, indices, frozen)
        return memory.within_memory("a run of the model", device, record)

    def _recorded(
        self,
        paths: Sequence[str],
        indices: Sequence[int],
        frozen: Mapping[str, Program],
        device: torch.device,
    ) -> dict[str, Batches]:
        """What these regions are called with, where the `frozen` ones are quantized and the rest in float.

        A batch's first run is whole. Later ones end once these regions have been called as often as then.
        """
        if not paths:
            return {}
        store = Store.beside(None)
        found = {path: Batches(store=store) for path in paths}

        def compute(index: int, path: str, inputs: list[Tensor]) -> Sequence[object]:
            own, _ = self.parts[path].source.signature.split_state(inputs)
            if path in found and all(x.numel() for x in own):
                found[path].append(inputs, self.batches.number(index))
            made[path] += 1
            if index in self.counts and all(made[p] >= self.counts[index][p] > 0 for p in paths):
                raise _Enough
            program = frozen.get(path) or self.parts[path].source
            return tree_map_only(Tensor, lambda x: x.to(program.device), run_program(program, inputs, device))

        for index in indices:
            made = Counter[str]()
            watched = [*paths, *frozen] if index in self.counts else None
            with (
                self.computing(functools.partial(compute, index), watched, frozen),
                contextlib.suppress(_Enough),
            ):
                self.outputs_for(index)
            self.counts.setdefault(index, made)
        return found

    def _calibrated(self, path: str, batches: Batches, device: torch.device) -> Prepared:
        part = self.parts[path]
        part.forget()
        if not len(batches):
            return self._without_data(path)
        for index, inputs in enumerate(batches):
            part.learn_inputs(inputs, batches.number(index), device)
        return part

    def _without_data(self, path: str) -> Prepared:
        """For a region that no batch reached."""
        table, config = self.table, dataclasses.replace(self.quantization_config, algo_config=None)
        _, steps = pipeline(config).with_own_passes_of(self.parts[path].pipeline).cut(before="annotate")
        program = run_passes(
            self.canonical[path].copy(), steps.prepare, Context(config, table=table), announces=False
        )
        detail = "no calibration batch reached it, so it was rounded to nearest"
        if static := needs_data(program):
            detail += " and its activations are quantized dynamically"
        for observer in static:
            observer.make_dynamic()
        program.events.append(Event("calibrate", "fallback", path, detail))
        return Prepared(program, config, steps, table=table)


class _ModelError:
    """How far the model's outputs are from float on some of its batches, with one region's graph replaced."""

    def __init__(self, owner: PreparedRegions, indices: Sequence[int]) -> None:
        self.owner, self.indices = owner, indices
        store = Store.beside(None)
        self.expected = [store.hold(self._outputs(index)) for index in indices]

    def _outputs(self, index: int) -> list[Tensor]:
        outputs = self.owner.outputs_for(index)
        return [x for x in outputs if isinstance(x, Tensor) and x.is_floating_point()]

    def measure(self, path: str, forward: Forward) -> float:
        total, is_scores = 0.0, hugging_face.is_causal_lm(self.owner.model)
        with self.owner.computing(lambda _, inputs: forward(inputs), [path]):
            for index, held in zip(self.indices, self.expected, strict=True):
                for place, (got, want) in enumerate(zip(self._outputs(index), held.get(), strict=False)):
                    if got.shape == want.shape:  # sizes may follow the data
                        total += validation.distance(got, want, is_scores=is_scores and not place)
        return total


def _line_up(floats: Batches, fitted: Batches, held_out: Batches) -> bool:
    pairs = zip(itertools.chain(fitted, held_out), floats, strict=False)
    return len(floats) == len(fitted) + len(held_out) and all(
        all(map(are_same_samples, *pair)) for pair in pairs
    )

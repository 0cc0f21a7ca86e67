"""The result of `fq.plan`: what a config would do to a model."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from fxquant.analysis.attention import query_key_sites
from fxquant.analysis.residual import find_streams
from fxquant.analysis.rules import matches
from fxquant.analysis.scale_groups import find_scale_groups
from fxquant.config.model import Config
from fxquant.inspection import text
from fxquant.inspection.summary import LayerSummary, float_parameters
from fxquant.ir.layers import LAYER, layer_of
from fxquant.ir.program import Event, Program

_LEFTOVERS_SHOWN, _KINDS_SHOWN = 5, 8


@dataclass(frozen=True)
class Match:
    field: str  # of the config
    pattern: str
    layers: tuple[str, ...]
    overruled: tuple[str, ...] = ()  # those of `layers` that an earlier pattern took


@dataclass(frozen=True)
class Leftover:
    name: str
    nbytes: int
    reason: str


@dataclass(frozen=True)
class RewriteSite:
    """A place where scales can be moved or a rotation can go."""

    name: str
    obstacle: str | None = None  # why it cannot be folded into the weights


@dataclass(frozen=True, repr=False)
class Forecast:
    layers: tuple[LayerSummary, ...]
    patterns: tuple[Match, ...]
    quantized_fraction: float
    leftovers: tuple[Leftover, ...]  # the float weights, the largest first
    float_bytes: int
    nbytes: int  # of the weights that result
    format: str
    file_bytes: int  # of the model's files in that format
    memory_bytes: int  # an estimate of the run's peak, with the model in memory
    streamed_memory_bytes: int  # the same, for a model that is given by name or folder
    recipe: tuple[str, ...]  # the algorithms that run with data
    scale_groups: tuple[RewriteSite, ...]
    rotation_sites: tuple[RewriteSite, ...]
    refusals: tuple[str, ...]  # why `prepare` would raise; the other fields then ignore the target
    events: tuple[Event, ...]

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        kept = ("name", "kind", "weight", "inputs", "parameters", "nbytes")
        return fields | {"layers": [{name: layer[name] for name in kept} for layer in fields["layers"]]}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_text(self, *, every_layer: bool = False) -> str:
        totals = [
            ("Quantized", f"{self.quantized_fraction:.1%} of the weights"),
            ("Weights", f"{text.size(self.float_bytes)} become {text.size(self.nbytes)}"),
            ("Size on disk", f"{text.size(self.file_bytes)} in the {self.format} format"),
            (
                "Memory to quantize",
                f"about {text.size(self.memory_bytes)}, or {text.size(self.streamed_memory_bytes)} streamed from disk",
            ),
            ("Recipe with data", ", ".join(self.recipe) or "plain rounding"),
        ]
        sections = {
            "The target would refuse this config; the rest ignores the target": list(self.refusals),
            "Plan": text.table(totals, left=2, indent=""),
            "Patterns": [_match_line(match) for match in self.patterns],
            "Layers": self._layer_lines(every_layer),
            "Largest float weights": self._leftover_lines(),
            "Scale groups": _site_lines(self.scale_groups),
            "Rotation sites": _site_lines(self.rotation_sites),
            "Notes": text.event_lines(event for event in self.events if "stays float" not in event.detail),
        }
        return "\n".join(
            "\n".join([title, *(f"  {text.printable(line)}" for line in lines)])
            for title, lines in sections.items()
            if lines
        )

    __str__ = __repr__ = to_text

    def _repr_html_(self) -> str:
        return text.preformatted(str(self))

    def _layer_lines(self, every_layer: bool) -> list[str]:
        if every_layer:
            rows = [(x.name, x.kind, x.weight, x.inputs, text.size(x.nbytes)) for x in self.layers]
            return text.table([("layer", "kind", "weights", "inputs", "size"), *rows], left=4, indent="")
        lines = []
        for label, names in text.formats(self.layers).items():
            lines += [f"{len(names)} x {label}", f"    {text.folded(names, _KINDS_SHOWN)}"]
        return lines

    def _leftover_lines(self) -> list[str]:
        by_reason: dict[str, list[Leftover]] = {}
        for leftover in self.leftovers:
            by_reason.setdefault(leftover.reason, []).append(leftover)
        sizes = {reason: sum(leftover.nbytes for leftover in own) for reason, own in by_reason.items()}
        return [
            f"{text.size(sizes[reason]):>9}  {text.folded((x.name for x in by_reason[reason]), 2)}: {reason}"
            for reason in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LEFTOVERS_SHOWN]
        ]


def _match_line(match: Match) -> str:
    count = f"{len(match.layers)} layer{'' if len(match.layers) == 1 else 's'}"
    taken = f"; an earlier pattern takes {len(match.overruled)} of them" if match.overruled else ""
    return f"{match.field} {match.pattern!r} matches {count}: {text.folded(match.layers) or 'none'}{taken}"


def _site_lines(sites: tuple[RewriteSite, ...]) -> list[str]:
    alike: dict[str, list[RewriteSite]] = {}
    for site in sites:
        alike.setdefault(text.without_numbers(site.name), []).append(site)
    lines = [
        (own[0].name if len(own) == 1 else f"{len(own)} x {pattern}")
        + (f" (not foldable: {own[0].obstacle})" if own[0].obstacle else "")
        for pattern, own in alike.items()
    ]
    rest = sum(len(own) for own in list(alike.values())[_KINDS_SHOWN:])
    return lines[:_KINDS_SHOWN] + [f"and {rest} more"] * bool(rest)


def pattern_matches(config: Config, layers: tuple[LayerSummary, ...]) -> tuple[Match, ...]:
    names, caches = [layer.name for layer in layers], config.kv_cache_quant_config
    uses = [("exclude", config.exclude), ("layer_quant_config", list(config.layer_quant_config))]
    found, taken = [], set()  # type: ignore[var-annotated]
    for field, patterns in [
        *uses,
        ("kv_cache_quant_config", list(caches) if isinstance(caches, dict) else []),
    ]:
        for pattern in patterns:
            own = tuple(name for name in names if matches(pattern, name))
            found.append(
                Match(field, pattern, own, tuple(n for n in own if n in taken and "cache" not in field))
            )
            taken.update(own)
    return tuple(found)


def leftovers_of(frozen: Program, events: list[Event]) -> list[Leftover]:
    reasons = {
        e.subject: e.detail.partition("stays float: ")[2] for e in events if "stays float: " in e.detail
    }
    fitted = next(
        (event for event in reversed(events) if event.step == "fit_target" and "float" in event.detail), None
    )
    nodes = {node.target: node for node in frozen.graph.find_nodes(op="get_attr")}
    leftovers = []
    for target in float_parameters(frozen):
        weight, name = frozen.weights[target], frozen.origins[target].names[0]
        layers = [layer_of(user).name for user in nodes[target].users if LAYER.has(user)]
        if sum(size > 1 for size in weight.shape) < 2:
            reason = "a bias or a gain"
        else:
            unexplained = fitted.detail.removeprefix("stays float: ") if fitted else "no layer reads it"
            reason = next(
                (reasons[subject] for subject in (*layers, name) if subject in reasons), unexplained
            )
        leftovers.append(Leftover(name, weight.nbytes, reason))
    for name, tensor in frozen.carried.tensors.items():
        if tensor.is_floating_point():
            leftovers.append(Leftover(name, tensor.nbytes, "the graph never reads it"))
    return leftovers


def sites_of(annotated: Program) -> tuple[tuple[RewriteSite, ...], tuple[RewriteSite, ...]]:
    """(scale groups, rotation sites)"""
    analysis = find_scale_groups(annotated)
    groups = [RewriteSite(group.name) for group in analysis.groups]
    groups += [RewriteSite(group.name, reason) for group, reason in analysis.unfoldable]
    rotations = [
        RewriteSite(
            f"r1: {stream.name}, {len(stream.writers)} writers and {len(stream.readers)} readers",
            stream.obstacle,
        )
        for stream in find_streams(annotated)
    ]
    rotations += [RewriteSite(f"r2: {group.name}") for group in analysis.groups if group.heads is not None]
    rotations += [
        RewriteSite(f"r3, at run time: {site.name}", site.obstacle) for site in query_key_sites(annotated)
    ]
    return tuple(groups), tuple(rotations)

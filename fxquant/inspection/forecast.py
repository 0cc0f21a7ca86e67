"""The result of `fq.plan`: what a config would do to a model."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

from fxquant.config.fields import JsonObject
from fxquant.inspection import duration, text
from fxquant.inspection.summary import LayerSummary
from fxquant.ir.program import Event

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
    layers: tuple[str, ...] = ()  # whose weight it is


@dataclass(frozen=True)
class RewriteSite:
    """A place where scales can be moved or a rotation can go."""

    name: str
    obstacle: str | None = None  # why it cannot be folded into the weights


@dataclass(frozen=True)
class CacheSize:
    """Of one sequence's state, in all the layers that keep it alike."""

    values: float  # for each token, or in all if `tokens` is 1
    tokens: int | None  # the most that it keeps


@dataclass(frozen=True, repr=False)
class Forecast:
    """What `fq.plan` found: each layer's format, the sizes, the memory that is needed, and any refusals."""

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
    caches: tuple[CacheSize, ...] = ()
    warnings: tuple[str, ...] = ()  # what the target's consumers will refuse, or serve differently
    # Rough times to quantize on this machine's CPU, by effort. A config that names its algorithms has only "default".
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def cache_values(self, context: int) -> int:
        """The values in a decoder's KV cache and other state, for one sequence of so many tokens."""
        return round(sum(cache.values * min(cache.tokens or context, context) for cache in self.caches))

    def to_dict(self) -> JsonObject:
        fields = dataclasses.asdict(self)
        kept = ("name", "kind", "weight", "inputs", "parameters", "nbytes")
        return fields | {"layers": [{name: layer[name] for name in kept} for layer in fields["layers"]]}

    def to_json(self) -> str:
        """Returns the plan as JSON text."""
        return json.dumps(self.to_dict(), indent=2)

    def to_text(self, *, every_layer: bool = False) -> str:
        """Gives the plan as it is printed.

        Args:
            every_layer: Lists each layer, in place of a summary by kind.

        Returns:
            The text.
        """
        totals = [
            ("Quantized", f"{self.quantized_fraction:.1%} of the weights"),
            ("Weights", f"{text.size(self.float_bytes)} become {text.size(self.nbytes)}"),
            ("Size on disk", f"{text.size(self.file_bytes)} in the {self.format} format"),
            (
                "Memory to quantize",
                f"about {text.size(self.memory_bytes)}, or {text.size(self.streamed_memory_bytes)} streamed from disk",
            ),
            ("Recipe with data", ", ".join(self.recipe) or "plain rounding"),
            ("Time on this CPU", self._times()),
        ]
        explained = {name for leftover in self.leftovers for name in (leftover.name, *leftover.layers)}
        sections = {
            "The target would refuse this config; the rest ignores the target": list(self.refusals),
            "Plan": text.table(totals, left=2, indent=""),
            "Patterns": [_match_line(match) for match in self.patterns],
            "Layers": self._layer_lines(every_layer),
            "Largest float weights": self._leftover_lines(),
            "Scale groups": _site_lines(self.scale_groups),
            "Rotation sites": _site_lines(self.rotation_sites),
            "Notes": text.event_lines(event for event in self.events if event.subject not in explained),
        }
        return "\n".join(
            "\n".join([title, *(f"  {text.printable(line)}" for line in lines)])
            for title, lines in sections.items()
            if lines
        )

    __str__ = __repr__ = to_text

    def _repr_html_(self) -> str:
        return text.preformatted(str(self))

    def _times(self) -> str:
        times = {effort: duration.in_words(seconds) for effort, seconds in self.seconds.items()}
        each = ", ".join(f"{time} at {effort} effort" for effort, time in times.items())
        return f"about {each if len(times) > 1 else ''.join(times.values())}"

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
    return [*lines[:_KINDS_SHOWN], f"and {rest} more"] if rest else lines

"""The tensors in transformers' cache objects. Importing this imports transformers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, PreTrainedConfig, cache_utils
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

if TYPE_CHECKING:
    from fxquant.ir.signature import State, StateKind

Place = tuple[int, "StateKind", str]  # as `State.place`
# Older versions have no such class, and so no layer is of it.
_INDEXED: type[DynamicLayer] = getattr(cache_utils, "DynamicCompressedLayer", type("Absent", (), {}))


def contents(cache: DynamicCache) -> list[tuple[Place, Tensor]]:
    return [entry for number in range(len(cache.layers)) for entry in layer_contents(cache, number)]


def layer_contents(cache: DynamicCache, number: int) -> list[tuple[Place, Tensor]]:
    """In the order of `StateKind`."""
    layer, found = cache.layers[number], list[tuple[Place, Tensor]]()
    if getattr(layer, "keys", None) is not None:
        found += ((number, "key", ""), layer.keys), ((number, "value", ""), layer.values)
    if isinstance(layer, LinearAttentionCacheLayerMixin):
        found += [((number, "conv", ""), x) for x in layer.conv_states.values() if x is not None]
        found += [((number, "recurrent", ""), x) for x in layer.recurrent_states.values() if x is not None]
    if isinstance(layer, _INDEXED):
        found += [((number, "index", name), x) for name, x in sorted(layer.compressed_states.items())]
        found += [((number, "tail", name), x) for name, x in sorted(layer.compression_tails.items())]
    return found


def note_groups(cache: DynamicCache) -> None:
    """Only a cache that may be rolled back notes the size of an index's groups."""
    for layer in cache.layers:
        if isinstance(layer, _INDEXED):
            layer.activate_past_recording()


def group_size(cache: DynamicCache, place: Place) -> int:
    number, kind, stream = place
    history = cache.layers[number].compression_history[stream] if kind == "index" else ()
    return history[0][0] if history else 1


class _ReplacedLayer(LinearAttentionLayer):
    is_compileable = False  # or generate() would treat a cache with no attention as a static one


def _plain_layer(attends: bool, replaced: int, has_index: bool) -> DynamicLayer | LinearAttentionLayer:
    """It keeps every token's keys: a model applies its sliding window through the mask too."""
    if has_index:
        return _INDEXED()
    if not attends:
        return _ReplacedLayer(number_of_states=replaced)
    return LinearAttentionAndFullAttentionLayer(number_of_states=replaced) if replaced else DynamicLayer()


def plain_cache(config: PreTrainedConfig) -> DynamicCache:
    """An empty cache with room for whatever the model's layers keep."""
    cache = DynamicCache()  # it adds a plain attention layer wherever the model asks for one
    with contextlib.suppress(Exception):  # the library has no cache for this config
        layers = DynamicCache(config=config).layers
        if any(isinstance(layer, LinearAttentionCacheLayerMixin | _INDEXED) for layer in layers):
            cache.layers = [
                _plain_layer(
                    isinstance(x, CacheLayerMixin), getattr(x, "number_of_states", 0), isinstance(x, _INDEXED)
                )
                for x in layers
            ]
    return cache


def has_recurrent_layers(config: PreTrainedConfig) -> bool:
    return any(getattr(layer, "number_of_states", 0) for layer in plain_cache(config).layers)


def windows_of(config: PreTrainedConfig) -> dict[int, int]:
    """By layer, the sliding windows to which the model's own cache is cut."""
    try:
        layers = DynamicCache(config=config).layers
    except Exception:  # the library has no cache for this config
        return {}
    return {number: window for number, layer in enumerate(layers) if (window := _window(layer))}


def _window(layer: CacheLayerMixin) -> int | None:
    return layer.sliding_window if type(layer) is DynamicSlidingWindowLayer else None


@contextlib.contextmanager
def without_writes(cache: DynamicCache) -> Iterator[None]:
    """Makes each state that is replaced follow from the old one, which the model would otherwise overwrite."""
    for layer in cache.layers:
        if isinstance(layer, _INDEXED):
            layer.update_compressed_states = functools.partial(_extend_index, layer)
    layers = [layer for layer in cache.layers if isinstance(layer, LinearAttentionCacheLayerMixin)]
    for layer in layers:
        layer.activate_past_recording()  # as for a cache that may be rolled back, which does it for convolutions
        layer.update_recurrent_state = functools.partial(_set_recurrent_state, layer)
    yield
    for layer in layers:
        for index, width in layer.conv_kernel_size.items():
            if width is not None:
                layer.conv_states[index] = layer.conv_states[index][..., -width:]


def _set_recurrent_state(
    layer: LinearAttentionLayer, state: Tensor, state_idx: int = 0, **_: object
) -> Tensor:
    layer.recurrent_states[state_idx] = state
    return state


def _extend_index(
    layer: DynamicLayer, rows: Tensor, counts: Tensor, length: int, group_size: int, name: str, *rest: object
) -> Tensor:
    """The library makes room only where a step starts a new group, and a trace would keep that test of sizes."""
    old = layer.compressed_states[name]
    capacity = (counts.shape[1] + group_size - 2) // group_size
    layer.compressed_states[name] = functional.pad(old, (0, 0, 0, length)).narrow(1, 0, capacity)
    return type(layer).update_compressed_states(layer, rows, counts, length, group_size, name, *rest)


def length_of(cache: DynamicCache) -> int:
    """How many tokens it covers. Older versions count them only in a layer of attention."""
    if any(isinstance(layer, CacheLayerMixin) for layer in cache.layers):
        return int(cache.get_seq_length())
    return max((int(getattr(layer, "cumulative_length_linear", 0)) for layer in cache.layers), default=0)


def is_recording(cache: DynamicCache) -> bool:
    """Whether its holder expects to roll replaced tensors back."""
    return any(
        isinstance(layer, LinearAttentionLayer | _INDEXED) and layer.record_past for layer in cache.layers
    )


class _Layer(NamedTuple):
    """The positions of one layer's tensors among the state, by `StateKind`."""

    key: list[int]
    value: list[int]
    conv: list[int]
    recurrent: list[int]
    index: list[int]  # type: ignore[assignment]
    tail: list[int]

    def build(self) -> DynamicLayer | LinearAttentionLayer:
        return _plain_layer(bool(self.key), max(len(self.conv), len(self.recurrent)), bool(self.index))


class CacheWriter:
    """Puts a step's state into a cache, as the model itself would have left it."""

    def __init__(self, states: Sequence[State]) -> None:
        self.places = [state.place for state in states]
        self.windows = {state.layer: state.window for state in states if state.window}
        count = max((state.layer for state in states), default=-1) + 1
        self._layers = [_Layer([], [], [], [], [], []) for _ in range(count)]
        for position, state in enumerate(states):
            getattr(self._layers[state.layer], state.kind).append(position)
        self._classes = [type(layer.build()) for layer in self._layers]

    @property
    def is_plain(self) -> bool:
        """Whether every layer keeps keys and values, and nothing else."""
        return all(cls is DynamicLayer for cls in self._classes)

    def clear(self, cache: DynamicCache) -> None:
        cache.layers = [layer.build() for layer in self._layers]

    def new_cache(self, *, is_recording: bool = False) -> DynamicCache:
        """An empty one, bounded by the windows. One that is recording waits for `crop` to drop tokens."""
        cache = DynamicCache()
        if self.windows:
            self.clear(cache)
        for number, window in self.windows.items():
            cache.layers[number] = DynamicSlidingWindowLayer(window)
            cache.layers[number].record_past = is_recording
        return cache

    def is_bounded(self, cache: DynamicCache) -> bool:
        """Whether it wants no token that has left its window. As in the float model, `DynamicCache()` wants all."""
        sliding = [layer for number, layer in enumerate(cache.layers) if self._slides(number, layer)]
        return len(sliding) == len(self.windows) and not any(layer.record_past for layer in sliding)

    def _slides(self, number: int, layer: CacheLayerMixin) -> bool:
        return number in self.windows and _window(layer) == self.windows[number]

    def write(self, cache: DynamicCache, state: Sequence[Tensor], length: int) -> None:
        """`state` is what the first `length` tokens left."""
        if list(map(type, cache.layers)) != self._classes:
            sliding = {number: x for number, x in enumerate(cache.layers) if self._slides(number, x)}
            cache.layers = [sliding.get(number) or held.build() for number, held in enumerate(self._layers)]
        for layer, held in zip(cache.layers, self._layers, strict=True):
            self._write_layer(layer, held, state)
            if _window(layer):
                _slide(layer, length)
            elif isinstance(layer, LinearAttentionLayer):
                layer.cumulative_length_linear = torch.full((), length, device=state[0].device)

    def advance(self, cache: DynamicCache, state: Sequence[Tensor], tokens: int) -> None:
        """`state` is what a part of the model holds after so many more tokens. Other parts' layers stay."""
        cache.layers += [DynamicLayer() for _ in self._layers[len(cache.layers) :]]
        for layer, held in zip(cache.layers, self._layers, strict=False):
            self._write_layer(layer, held, state)
            if held.conv or held.recurrent:
                added = torch.full((), tokens, device=layer.device)
                layer.cumulative_length_linear = added + getattr(layer, "cumulative_length_linear", 0)

    def _write_layer(self, layer: CacheLayerMixin, held: _Layer, state: Sequence[Tensor]) -> None:
        if held.key:
            keys, values = state[held.key[0]], state[held.value[0]]
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        if held.conv or held.recurrent:
            _replace(layer, [state[i] for i in held.conv], [state[i] for i in held.recurrent])
        if held.index:
            layer.compressed_states = {self.places[i][2]: state[i] for i in held.index}
            layer.compression_tails = {self.places[i][2]: state[i] for i in held.tail}


def _slide(layer: DynamicSlidingWindowLayer, length: int) -> None:
    layer.cumulative_length = length
    dropped = layer.keys.shape[2] - (layer.sliding_window - 1)
    if dropped > 0 and not layer.record_past:
        kept = layer.keys[:, :, dropped:], layer.values[:, :, dropped:]
        # A slice keeps all of its tensor alive. That of a single step can be extended in place.
        layer.keys, layer.values = kept if dropped == 1 else map(torch.clone, kept)


def has_room(cache: DynamicCache, place: Place) -> bool:
    """Whether that layer keeps such a tensor whole, or will when it is added. What is replaced has no rollback."""
    number, kind, _ = place
    layer = cache.layers[number] if number < len(cache.layers) else DynamicLayer()
    if kind in ("key", "value"):
        return type(layer) in (DynamicLayer, LinearAttentionAndFullAttentionLayer, _INDEXED)
    keeper = _INDEXED if kind in ("index", "tail") else LinearAttentionLayer
    return isinstance(layer, keeper) and (kind == "index" or not layer.record_past)


def _replace(layer: LinearAttentionLayer, conv: list[Tensor], recurrent: list[Tensor]) -> None:
    for index, tensor in enumerate(conv):
        # The slice of a long prompt would keep all of it alive.
        layer.conv_states[index], layer.conv_kernel_size[index] = tensor.contiguous(), tensor.shape[-1]
        layer.is_conv_states_initialized[index] = True
    for index, tensor in enumerate(recurrent):
        layer.recurrent_states[index], layer.is_recurrent_states_initialized[index] = tensor, True
    layer.has_previous_state = dict.fromkeys(layer.has_previous_state, True)
    for tensor in (*conv, *recurrent):
        layer.dtype, layer.device = tensor.dtype, tensor.device

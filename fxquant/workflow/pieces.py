"""The plan of a model that arrives in pieces, one at each call, as under torch.compile."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import weakref

from torch import nn

from fxquant.analysis.layer_table import table_of
from fxquant.analysis.planning import plan_layers
from fxquant.analysis.rules import check_patterns
from fxquant.compat import torch_api
from fxquant.config.model import Config
from fxquant.errors import ConfigError, DataError
from fxquant.ir.program import Program
from fxquant.ir.runner import announce
from fxquant.ir.table import LayerEntry, LayerTable
from fxquant.models.float_model import attributes_kept
from fxquant.workflow.survey import Survey, survey

# Each model's settled tables, with their configs. They hold no weights, which may change between pieces.
_settled = weakref.WeakKeyDictionary[nn.Module, list[tuple[Config, LayerTable]]]()


def table_for(piece: Program, model: nn.Module | None, config: Config) -> LayerTable:
    """The whole model's settled table, in which each layer of the piece can be looked up.

    It is settled when the first piece arrives. A piece may show what the model's modules did not, such as a weight
    that is used through a function. That is then planned too, with the group size that the model has.
    """
    if model is None:  # Dynamo traced through it, so the piece is all that there is
        table = table_of([piece])
        _check_patterns(config, table, [])
        return _planned(table, config)
    tables = _settled.setdefault(model, [])
    known = next((table for other, table in tables if other == config), None)
    if known is None:
        found = _survey(model)
        table = _with_news(dataclasses.replace(found.table, caches=[], weights={}), piece)
        _check_patterns(config, table, found.other_matrices)
    else:
        table = _with_news(known, piece)
    if table is not known:
        tables[:] = [*(pair for pair in tables if pair[1] is not known), (config, _planned(table, config))]
    names = {entry.name for entry in table.layers if entry.scale_group is not None}
    weights = {
        path: module.weight
        for path, module in model.named_modules()
        if path in names and isinstance(module, nn.Linear)
    }
    return dataclasses.replace(table, weights=weights)


def _survey(model: nn.Module) -> Survey:
    """The user's own call is not run a second time, but a language model is watched on made-up tokens."""
    uncompiled = copy.copy(model)  # a copy leaves `Module.compile` behind
    vars(uncompiled).pop("forward", None)
    if not any(map(torch_api.is_compiled, uncompiled.modules())):
        with contextlib.suppress(DataError), attributes_kept(uncompiled):  # it may need images too
            return survey(uncompiled)
    return survey(uncompiled, runs=False)


def _check_patterns(config: Config, table: LayerTable, other_matrices: list[str]) -> None:
    """A later piece may show that one of the other matrices is a layer's."""
    try:
        check_patterns(
            config, [*(entry.name for entry in table.layers), *other_matrices], table.module_classes
        )
    except ConfigError as error:
        raise ConfigError(
            f"{error} If it names a layer of another model, compile each model with its own config."
        ) from None


def _with_news(whole: LayerTable, piece: Program) -> LayerTable:
    """The table itself, or a copy with the piece's entries for the layers that it lacks or describes otherwise."""
    calls, own = whole.calls(), table_of([piece], whole)
    news = {
        key: entries
        for key, entries in own.calls().items()
        if list(map(_facts, entries)) != list(map(_facts, calls.get(key, ())))
    }
    if not news:
        return whole
    layers = [dataclasses.replace(entry) for entries in (calls | news).values() for entry in entries]
    return dataclasses.replace(whole, layers=layers, module_classes=own.module_classes)


def _facts(entry: LayerEntry) -> tuple[object, ...]:
    """All that a layer's plan follows from, without data."""
    values = [x and (len(x.shape), x.dtype) for x in (*entry.inputs, entry.output)]
    return (
        entry.layer,
        entry.weight,
        values,
        entry.has_bias,
        entry.why_activations_stay_float,
        entry.is_guessed,
    )


def _planned(table: LayerTable, config: Config) -> LayerTable:
    earlier = set(table.events)
    plan_layers(table, config)
    announce(event for event in table.events if event not in earlier)
    return table

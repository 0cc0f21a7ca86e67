"""Typed facts about nodes. They are kept in `node.meta`, so they follow a node into copies of its graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast, overload

from torch import fx

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Annotation(Generic[Fact]):
    """One kind of fact. It is declared in the module that gives it its meaning, and its values never change."""

    key: str

    def has(self, node: fx.Node) -> bool:
        return self.key in node.meta

    def of(self, node: fx.Node) -> Fact:
        return cast(Fact, node.meta[self.key])

    @overload
    def get(self, node: fx.Node) -> Fact | None: ...

    @overload
    def get(self, node: fx.Node, default: Fact) -> Fact: ...

    def get(self, node: fx.Node, default: Fact | None = None) -> Fact | None:
        return node.meta.get(self.key, default)

    def set(self, node: fx.Node, fact: Fact) -> None:
        node.meta[self.key] = fact

    def pop(self, node: fx.Node) -> Fact | None:
        return node.meta.pop(self.key, None)


MODULE = Annotation[str]("module")


def module_of(node: fx.Node) -> str:
    """The path of the module that made the node. The model's own is empty."""
    return MODULE.get(node, "")


def is_inside(path: str, modules: Iterable[str]) -> bool:
    """Whether the path is that of one of the modules, or of something in one."""
    return any(f"{path}.".startswith(f"{module}.") for module in modules)

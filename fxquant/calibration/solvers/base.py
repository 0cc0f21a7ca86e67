"""What a solver is, and the registry that finds the one for a config."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from torch import fx

from fxquant.calibration.solvers.problem import LayerProblem
from fxquant.config.algorithms import SolverConfig, is_built_in, register_algorithm
from fxquant.errors import ConfigError
from fxquant.numerics.tensor import QuantizedTensor

if TYPE_CHECKING:
    from fxquant.calibration.engine import Engine

Options = TypeVar("Options", bound=SolverConfig, covariant=True)


class Solver(Generic[Options]):
    """Subclass this, choose the codes in `solve`, and register the class with `register_solver`."""

    # The float model runs alongside, and the moments tell how far each layer is from its float output.
    aims_at_float: ClassVar[bool] = False
    # With `aims_at_float`, a layer that writes to a residual stream aims at the float stream.
    heals_stream: ClassVar[bool] = False
    # No token counts for much more than the median one.
    balances_tokens: ClassVar[bool] = False
    # A layer's bias takes up its mean error, so the moments are centred.
    refits_bias: ClassVar[bool] = False
    # A head that is not solved, being tied or of 5 bits or more, is rounded by heavily damped GPTQ.
    improves_head: ClassVar[bool] = False

    def __init__(self, config: Options) -> None:
        self.config = config

    @property
    def uses_fisher(self) -> bool:
        """Whether tokens count by their gradients, and the problem has its layers' `fishers`."""
        return False

    def solve(self, problem: LayerProblem) -> Sequence[QuantizedTensor] | None:
        """Chooses the codes of the layers that share an input.

        Args:
            problem: Their float weights, their grid, and the statistics of their input.

        Returns:
            The codes of each weight, on the problem's grid; or None, to have them rounded to nearest.
        """
        raise NotImplementedError

    def solve_block(self, engine: Engine, block: Sequence[fx.Node]) -> None:
        """By default each layer is solved in turn, on inputs that have passed through those before it."""
        engine.walk(block, self)


SolverClass = TypeVar("SolverClass", bound=type[Solver[Any]])
_SOLVERS: dict[type[SolverConfig], type[Solver[SolverConfig]]] = {}


def register_solver(config_class: type[SolverConfig]) -> Callable[[SolverClass], SolverClass]:
    """Adds a solver, whose config's `name` can then be given wherever an algorithm's can.

    Args:
        config_class: A subclass of `SolverConfig`, with the solver's name and options.

    Returns:
        A decorator for a subclass of `Solver`.

    Raises:
        ConfigError: Either class is of the wrong kind, or the name is taken by a built-in algorithm.
    """
    if not (isinstance(config_class, type) and issubclass(config_class, SolverConfig)):
        raise ConfigError(
            f"register_solver takes a subclass of fq.SolverConfig, not {config_class!r}. "
            "Write @fq.register_solver(MyConfig) above the solver's class."
        )

    def register(solver_class: SolverClass) -> SolverClass:
        if not (isinstance(solver_class, type) and issubclass(solver_class, Solver)):
            raise ConfigError(f"A solver must be a subclass of fq.Solver, not {solver_class!r}.")
        if config_class in _SOLVERS and is_built_in(config_class):
            raise ConfigError(f"{config_class.__name__} has its solver. Subclass it, under a new name.")
        register_algorithm(config_class)
        _SOLVERS[config_class] = solver_class
        return solver_class

    return register


def solver_for(config: SolverConfig) -> Solver[SolverConfig]:
    return _SOLVERS[type(config)](config)

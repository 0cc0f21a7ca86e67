"""A preset's steps as passes, what passes require, and solvers from outside the package."""

import copy
import dataclasses
import functools
import pickle

import kit
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.config import algorithms
from fxquant.frontends import capture
from fxquant.ir.interpreter import run_program
from fxquant.ir.ops import aten
from fxquant.ir.runner import Context, run_passes
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.recipes.choice import algorithms_for

pytestmark = pytest.mark.filterwarnings("ignore:.*damping:fxquant.FxQuantWarning")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)).eval()
    layers[0].weight.data[:, ::16] /= 40
    return layers


@functools.cache
def traced(model):
    return capture(model, torch.randn(2, 64))


@pytest.fixture(autouse=True)
def _traced_once():
    with kit.tracing_gives(lambda model, example: traced(model)):
        yield


def batches(*, outliers):
    """Rotation and smoothing pay only where there are outlier channels."""
    sizes = torch.ones(64)
    sizes[::16] = 40 if outliers else 1
    generator = torch.Generator().manual_seed(1)
    return [(torch.rand(128, 64, generator=generator) - 0.5) * sizes for _ in range(4)]


class Triple(fq.Pass):
    name = "triple"

    def run(self, program, context):
        (result,) = program.outputs
        program.output_node.args = (
            [program.insert_before(program.output_node, aten.mul.Tensor, result, 3.0)],
        )
        self.record(program, "changed", "the output")


def needing(*conditions):
    return type("Needy", (Triple,), {"name": "needy", "requires": conditions})()


def recipe_of(quantized):
    return kit.events(quantized, "best_recipe", "note")[-1].detail


def test_the_steps_are_printed_and_logged_one_by_one(model):
    text = str(fq.pipeline("w4a4"))
    assert (
        text.index("best_recipe")
        < text.index("rotation")
        < text.index("autosmoothquant")
        < text.index("refit")
    )
    log = fq.log_passes(model, "w4a4", batches(outliers=True))
    steps = list(log)
    assert steps[steps.index("rotation") : steps.index("insert_qdq")] == [
        *("rotation", "autosmoothquant", "fit_scales 2", "insert_observers", "refit", "best_recipe")
    ]
    assert "hadamard" in {node.operator for node in log.changes("rotation").added}
    assert {event.step for event in log.changes("refit").events} == {"refit"}


def test_the_log_shows_an_attempt_and_its_undoing(model):
    log = fq.log_passes(model, "w4a4", batches(outliers=False))
    undo = log.changes("undo")
    assert "hadamard" in {node.operator for node in undo.removed} - set(kit.operators(log.result))
    assert [(event.outcome, event.subject) for event in undo.events] == [
        ("skipped", "rotation, autosmoothquant")
    ]
    assert str(log["undo"]) == str(log["fit_scales"]) and not kit.events(log.result, "rotation")


@pytest.mark.parametrize("after", ["rotation", "autosmoothquant", "insert_observers", "refit", "best_recipe"])
@pytest.mark.parametrize(
    ("preset", "outliers", "recipe"),
    [
        ("w4a4", True, "rotation, autosmoothquant, refit"),
        ("w4a4", False, "refit"),  # undone
        ("w4a16", True, "refit"),  # not chosen
    ],
)
def test_an_inserted_pass_takes_effect_once_and_leaves_the_recipe_alone(
    model, preset, outliers, recipe, after
):
    data, pipeline = batches(outliers=outliers), fq.pipeline(preset).insert(Triple(), after=after)
    quantized, usual = (fq.quantize(model, preset, data, pipeline=own) for own in (pipeline, None))
    assert not pipeline.only_quantizes and len(kit.events(quantized, "triple")) == 1
    assert recipe_of(quantized) == recipe_of(usual) == recipe
    assert torch.allclose(quantized(data[0]), 3 * usual(data[0]), atol=1e-5)


@pytest.mark.parametrize("after", ["rotation", "smoothquant", "gptq", "range_search"])
def test_inserting_after_a_listed_algorithm(model, after):
    config, seen = fq.preset("w4a8", algorithms=["gptq", "rotation", "range_search", "smoothquant"]), []
    pipeline = fq.pipeline(config).insert(Triple(), after=after)
    with pytest.warns(fq.FxQuantWarning, match="nothing in it could be rotated"):
        fq.quantize(
            model, config, batches(outliers=True), pipeline=pipeline, after_pass=lambda n, _: seen.append(n)
        )
    assert seen[seen.index("triple") - 1] == after.replace("range_search", "gptq")
    assert seen.count("triple") == seen.count(after) == 1


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize("preset", ["w4a4", "w4a8", "w8a8-dynamic", "w3a16"])
def test_every_chosen_algorithm_has_a_step(model, preset, has_data):
    config, seen = fq.preset(preset), []
    front, rest = fq.pipeline(config).cut(before="annotate")
    program = run_passes(traced(model).copy(), [*front, *rest.prepare], Context(config))
    chosen = {algorithm.name for algorithm in algorithms_for(program, config, has_data=has_data)}
    context = Context(config, [[x] for x in batches(outliers=True)[:has_data]])
    run_passes(program, rest.convert, context, lambda name, _: seen.append(name), announces=False)
    assert chosen == set(seen) & set(algorithms.ALGORITHMS)


def test_a_weight_that_changes_after_its_solver_is_rounded_anew(model):
    class Negate(fq.Pass):
        def run(self, program, context):
            name = list(program.solved)[-1]
            program.weights[name] = -program.weights[name]

    data, pipeline = batches(outliers=False), fq.pipeline("w4a16").insert(Negate(), after="refit")
    with pytest.warns(fq.FxQuantWarning, match="changed after its codes were chosen"):
        quantized = fq.quantize(model, "w4a16", data, pipeline=pipeline)
    assert (kit.weights(quantized)["2"].dequantize() + model[2].weight).abs().max() < 0.02


@pytest.mark.parametrize("prefers_rounding", [True, False])
def test_the_whole_models_error_decides_where_it_is_given(model, prefers_rounding):
    config, data, outputs = fq.preset("w4a4"), batches(outliers=True), []

    def model_error(forward):
        outputs.extend(forward(data[:1]))
        error = float((outputs[-1] - model(data[0])).norm())
        return 1 / error if prefers_rounding else error

    context = Context(config, [[x] for x in data], model_error=model_error)
    program = run_passes(traced(model).copy(), fq.pipeline(config), context)
    notes = [event.detail for event in program.events if event.subject == "the recipe"]
    assert notes == ["plain rounding" if prefers_rounding else "rotation, autosmoothquant, refit"]
    # The rewrites, plain rounding and the solver are measured, in that order.
    assert len(outputs) == 3
    assert torch.allclose(run_program(program, data[:1])[0], outputs[1 if prefers_rounding else 2], atol=1e-5)


def test_checkpoints_know_of_a_nested_pass(model, tmp_path):
    data, pipeline = batches(outliers=True), fq.pipeline("w4a4").insert(Triple(), after="rotation")
    fq.quantize(model, "w4a4", data, work_dir=tmp_path)
    with pytest.warns(fq.FxQuantWarning, match="made with another config"):
        first = fq.quantize(model, "w4a4", data, work_dir=tmp_path, pipeline=pipeline)
    resumed = fq.quantize(
        model, "w4a4", data, work_dir=tmp_path, pipeline=pickle.loads(pickle.dumps(pipeline))
    )
    assert kit.same_codes(first, resumed) and recipe_of(resumed) == recipe_of(first)


@pytest.mark.parametrize(
    ("condition", "after", "message"),
    [
        ("annotations", "canonicalize", "holds only after 'annotate' and before 'freeze'"),
        ("observers", "rotation", "holds only after 'insert_observers' and before 'insert_qdq'"),
        ("frozen", "best_recipe", "holds only after 'freeze'"),
        ("float", "freeze", "holds only before 'freeze'"),
        ("data", "annotate", "only the passes of convert see"),
        ("observer", "refit", "must be a tuple of some of data, annotations"),
    ],
)
def test_a_pass_is_refused_where_what_it_requires_cannot_hold(condition, after, message):
    with pytest.raises(fq.ConfigError, match=message):
        fq.pipeline("w4a4").insert(needing(condition), after=after)


def test_a_pass_that_requires_data_gets_it_or_nothing_runs(model):
    config, seen = kit.plain("w8a16"), []
    pipeline = fq.pipeline(config).insert(needing("data", "frozen"), after="freeze")
    prepared = fq.prepare(model, config, torch.randn(2, 64), pipeline=pipeline)
    with pytest.raises(fq.DataError, match="data"):
        fq.convert(prepared, after_pass=lambda name, _: seen.append(name))
    assert not seen and kit.events(fq.convert(fq.calibrate(prepared, batches(outliers=False))), "needy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DropConfig(fq.SolverConfig):
    name: str = "drop"
    column: int = 1


class Drop(fq.Solver):
    """Zeroes one column of each weight."""

    calls = 0

    def solve(self, problem):
        Drop.calls += 1
        return problem.nearest(
            [w.index_fill(1, torch.tensor(self.config.column), 0) for w in problem.weights]
        )


@pytest.fixture
def registry():
    """What a test registers is gone after it."""
    known = dict(algorithms.ALGORITHMS)
    fq.register_solver(DropConfig)(Drop)
    yield
    algorithms.ALGORITHMS.clear()
    algorithms.ALGORITHMS.update(known)


def solved_by(*listed):
    return fq.preset("w4a16", algorithms=listed)


def zero_columns(quantized):
    weights = torch.cat([codes.dequantize() for codes in kit.weights(quantized).values()])
    return {column for column in range(64) if not weights[:, column].any()}


def test_a_solver_from_outside_decides_the_codes(model, registry, tmp_path):
    config, data = solved_by("drop"), batches(outliers=False)
    assert zero_columns(fq.quantize(model, config, data, work_dir=tmp_path)) == {1}
    calls = Drop.calls
    assert zero_columns(fq.quantize(model, config, data, work_dir=tmp_path)) == {1} and Drop.calls == calls
    assert zero_columns(fq.quantize(copy.deepcopy(model), kit.eager(config), data)) == {1}
    assert not zero_columns(fq.quantize(model, solved_by("gptq"), data)) and "drop" in str(
        fq.pipeline(config)
    )
    assert fq.plan(model, config).recipe == ("drop",)
    with pytest.raises(fq.DataError, match="drop learns from data"):
        fq.quantize(model, config, example_inputs=data[0])


def test_its_config_is_saved_and_the_model_loads_without_it(model, registry, tmp_path):
    config = solved_by(DropConfig(column=5))
    fq.save(fq.quantize(model, config, batches(outliers=False)), tmp_path)
    assert fq.inspect(fq.load(tmp_path)).config == config == fq.Config.from_json(config.to_json())
    del algorithms.ALGORITHMS["drop"]
    assert zero_columns(fq.load(tmp_path)) == {5} and fq.inspect(fq.load(tmp_path)).layers
    with pytest.raises(fq.ConfigError, match="fq.register_solver"):
        fq.Config.from_json(config.to_json())


def test_a_solver_that_needs_no_data_runs_without(model, registry):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class DataFree(DropConfig):
        needs_data = False
        name: str = "data_free"

    fq.register_solver(DataFree)(Drop)
    assert zero_columns(fq.quantize(model, solved_by("data_free"), example_inputs=torch.randn(2, 64))) == {1}


@pytest.mark.parametrize(
    "solve",
    [
        lambda self, problem: problem.weights,
        lambda self, problem: [],
        lambda self, problem: [QuantizedTensor.from_float(w[:1], problem.grid) for w in problem.weights],
    ],
)
def test_what_is_not_the_codes_is_refused(model, registry, solve):
    fq.register_solver(DropConfig)(type("Wrong", (fq.Solver,), {"solve": solve}))
    with pytest.raises(fq.PassError, match="'drop' gave no valid codes for 0"):
        fq.quantize(model, solved_by("drop"), batches(outliers=False))


def test_faults_in_registering(registry):
    def config_class(name):
        return dataclasses.make_dataclass("Own", [("name", str, name)], bases=(DropConfig,), frozen=True)

    for wrong, message in [
        (config_class("gptq"), "is taken"),
        (config_class("My solver"), "in lower case"),
        (type("NoDataclass", (fq.SolverConfig,), {"name": "own"}), "needs @dataclass"),
        (fq.GPTQConfig, "has its solver"),
        (Drop, "subclass of fq.SolverConfig"),
    ]:
        with pytest.raises(fq.ConfigError, match=message):
            fq.register_solver(wrong)(Drop)
    with pytest.raises(fq.ConfigError, match="has no solver"):
        config_class("own")()
    with pytest.raises(fq.ConfigError, match="could not be saved"):
        DropConfig(column=torch.ones(()))
    with pytest.raises(fq.ConfigError, match="keep only one"):
        solved_by("drop", "gptq")

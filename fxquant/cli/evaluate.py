"""fxquant eval."""

from __future__ import annotations

from collections.abc import Sequence

import click
from torch import nn

from fxquant.api import evaluating
from fxquant.api.named_models import open_float, open_model, open_reference
from fxquant.api.outputs import save
from fxquant.backends.saved import is_saved_model
from fxquant.cli import options, tables
from fxquant.cli.data import HeldOutOptions, data_options
from fxquant.cli.gate import Gate, gate_options, score_fields
from fxquant.cli.results import Results, json_option
from fxquant.cli.tasks import TaskOptions, show_scores, task_options
from fxquant.data.own_text import HELD_OUT_SEED
from fxquant.evaluation import cost
from fxquant.evaluation.onnx_model import OnnxModel
from fxquant.evaluation.quality import Scores
from fxquant.frontends import is_onnx
from fxquant.numerics import verdicts


@click.command("eval")
@options.model
@click.option("--reference", help="The float model.  [default: the one that MODEL came from]")
@data_options(HeldOutOptions, "--data", "--text")
@task_options
@gate_options
@click.option("--speed/--no-speed", default=True, help="Time both models too.")
@click.option("--update-card", is_flag=True, help="Save MODEL again, with the scores in its model card.")
@options.lowered
@options.seed
@options.trust
@json_option
@options.reported
def evaluate(
    model: str,
    reference: str | None,
    data: HeldOutOptions,
    scoring: TaskOptions,
    gate: Gate,
    speed: bool,
    update_card: bool,
    lower: bool,
    seed: int | None,
    trust_remote_code: bool,
    results: Results,
) -> None:
    """Show the size, quality and speed of MODEL beside its float model's.

    Without --data or --tasks, a language model is scored on text that the float model writes.

    \b
    Examples:
      fxquant eval smol --data held-out.txt
      fxquant eval smol --tasks gsm8k,wikitext --limit 100
      fxquant eval vit --data photos/ --samples 100
      fxquant eval vit.onnx --reference google/vit-base-patch16-224 --data photos/
      fxquant eval minilm --data reviews.csv --column body
    """
    if update_card and not is_saved_model(model):
        raise click.UsageError("--update-card is for a quantized model's folder.")
    if is_onnx(model):
        if reference is None or scoring.tasks:
            raise click.UsageError(
                "An ONNX file needs --reference with its float model, and takes no --tasks."
            )
        _evaluate_file(model, reference, data, gate, speed, trust_remote_code, results)
        return
    named = open_model(model, trust_remote_code)
    tasks = scoring.open(named)
    original = open_reference(named, reference)
    if gate.is_set and original is named:
        raise click.UsageError(f"{model} is no saved quantized model. Give --reference, to compare it with.")
    batches = data.batches_to_compare(named, original)
    runner = named.runnable(on_kernels=lower)
    if tasks is not None:
        columns = {"float": original.model} | ({} if original is named else {"quantized": runner})
        show_scores(tasks, named, columns, results)
        if not (batches or update_card or gate.is_set):
            return
    batches = batches or data.own_text(original, (seed or 0) + HELD_OUT_SEED)
    processor = original.preprocessor.processor if original.traits.answers_in_words else None
    sizes = {"float_bytes": cost.weight_bytes(original.model), "nbytes": cost.weight_bytes(named.model)}
    scores = evaluating.evaluate(runner, batches, original.model, processor)
    timings = list(cost.timings(runner, original.model, batches[0])) if speed else []
    _show(results, sizes, scores, timings, has_verdict=original is not named)
    if scores.verdict and original is not named:
        advice = "" if scores.verdict == "negligible" else " fxquant inspect says what would lower it."
        results.show(verdicts.sentence(scores.verdict) + advice, {})
    gate.check(scores, " The card was not changed." if update_card else "")
    if update_card:
        save(runner, model)


def _evaluate_file(
    path: str,
    reference: str,
    data: HeldOutOptions,
    gate: Gate,
    speed: bool,
    trusts_code: bool,
    results: Results,
) -> None:
    runner = OnnxModel(path)
    original: nn.Module
    if is_onnx(reference):
        if not (batches := data.onnx_batches(reference)):
            raise click.UsageError("Give --data with .npy or .npz files to compare the two files on.")
        original = OnnxModel(reference)
    else:
        named = open_float(reference, "float32", trusts_code)
        batches = data.batches_to_compare(named, named) or data.own_text(named, HELD_OUT_SEED)
        original = named.model
    scores = evaluating.evaluate(runner, batches, original)
    float_bytes = original.nbytes if isinstance(original, OnnxModel) else cost.weight_bytes(original)
    timings = [cost.forward_timing(runner, original, batches[0])] if speed else []
    _show(results, {"float_bytes": float_bytes, "nbytes": runner.nbytes}, scores, timings, has_verdict=True)
    if scores.verdict:
        results.show(verdicts.sentence(scores.verdict), {})
    gate.check(scores)


def _show(
    results: Results,
    sizes: dict[str, int],
    scores: Scores,
    timings: Sequence[cost.Timing],
    *,
    has_verdict: bool,
) -> None:
    rows = [tables.size_row(*sizes.values()), *tables.quality_rows(scores), *map(tables.speed_row, timings)]
    fields = sizes | score_fields(scores) | {"timings": [timing._asdict() for timing in timings]}
    results.show(tables.comparison(rows), fields | ({} if has_verdict else {"verdict": None}))

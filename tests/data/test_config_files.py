import json
import random

import pytest
from fuzzing import mutate

import fxquant as fq

CONFIG = fq.preset("w4a8", exclude=["*.tête"], kv_cache="fp8", algorithms=["rotation", "awq", "gptq"])
TEXT = json.dumps(CONFIG.to_dict(), indent=2, ensure_ascii=False)
QUARK = {"name": "smooth", "alpha": 0.5, "scaling_layers": [{"prev_op": "norm", "layers": ["q"], "inp": "q"}]}


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_config_as_editors_save_it(encoding, tmp_path):
    text = TEXT.replace('"dtype": "int8"', '"DType ": "INT8"').replace('"gptq"', '"GPTQ"')
    text = text.replace('"seed": 0', '"seed": 0.0')
    (tmp_path / "a.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert text != TEXT and fq.Config.from_file(tmp_path / "a.json") == CONFIG


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"seed": 1, "seed": 2}', "twice"),
        ('{"seed": 1, "Seed": 2}', "twice"),
        ('{"seed": 1,}', "line 1.*no comma"),
        ('{\n// mine\n"seed": 1}', "line 2.*no comments"),
        ('{"algo_config": {"name": "refit", "strength": Infinity}}', "strength"),
        ('{"algo_config": {"name": "adaround", "iterations": 1e12}}', "from 1 to 1000000"),
        ("[" * 33 + "]" * 33, "nested over 32"),
        ("[" * 100_000, "nested over 32"),
        (" " * (17 << 20), "larger than 16 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, message):
    with pytest.raises(fq.ConfigError, match=message):
        fq.Config.from_json(text)


def changed(original, seed):
    value, chance = json.loads(json.dumps(original)), random.Random(seed)
    for _ in range(chance.randint(1, 2)):
        mutate(value, chance)
    return json.dumps(value)


def test_a_changed_config_is_refused_or_round_trips():
    originals, accepted = [CONFIG.to_dict(), *(fq.preset(name).to_dict() for name in fq.PRESETS)], 0
    for seed in range(2000):
        try:
            config = fq.Config.from_json(changed(originals[seed % 2 * seed % len(originals)], seed))
        except fq.ConfigError:
            continue
        assert fq.Config.from_json(config.to_json()) == config, seed
        accepted += 1
    assert 100 < accepted < 1900


def test_a_changed_algorithm_file_is_refused_or_read(tmp_path):
    names = set()
    for seed in range(300):
        (tmp_path / "a.json").write_text(changed(QUARK, seed))
        try:
            names.add(fq.load_quant_algo_config_from_file(tmp_path / "a.json").name)
        except fq.ConfigError:
            names.add(None)
    assert names == {"smoothquant", None}

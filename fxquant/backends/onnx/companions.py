"""The configs beside a transformers model's ONNX files, and what is said of the libraries that read them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from fxquant import libraries
from fxquant.backends.exports.flow import ExportJob
from fxquant.backends.files import ownership, side_files
from fxquant.backends.onnx import genai, optimum
from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError
from fxquant.ir.program import Program
from fxquant.models.side_files import for_transformers_4
from fxquant.runs.checksums import checksum_of


def objections(program: Program, *, is_folder: bool) -> dict[str, str]:
    """By library, where it will not run the export as the quantized model runs."""
    if program.metadata.hf_config is None:
        return {}
    found = {"optimum": optimum.objection(program, is_folder=is_folder)}
    if genai.generates(program):
        found["onnxruntime-genai"] = genai.objection(program, is_folder=is_folder) or genai.caveat(program)
    texts = {library: text or _own_loop(program) for library, text in found.items()}
    return {library: text for library, text in texts.items() if text}


def _own_loop(program: Program) -> str | None:
    """What the model's generate() does to its cache, and no library's loop does."""
    habits = program.metadata.habits or {}
    if length := habits.get("restart_length"):
        return f"differs past {length} tokens, where the model's generate() starts its cache anew"
    if length := habits.get("cache_window"):
        return f"differs past {length} tokens, where the model's generate() drops the oldest"
    return None


def write(job: ExportJob, parts: Mapping[str, Program], *, is_for_onnxruntime: bool) -> None:
    """`parts` are the programs of the ONNX files, by their names. Both libraries run them in ONNX Runtime."""
    program, is_folder = job.program, job.path.is_dir()
    stage, folder = (job.path, job.destination) if is_folder else (job.path.parent, job.destination.parent)
    _respell_tokenizer(stage, folder)
    if program.metadata.hf_config is None and not libraries.published_config(program):
        return
    if is_for_onnxruntime:
        job.notices += [f"{name} {text}." for name, text in objections(program, is_folder=is_folder).items()]
    if optimum.ENCODER in parts and (folder / optimum.MERGED).exists():
        raise ExportError(
            f"optimum would load {folder / optimum.MERGED} in place of this export. Choose another folder."
        )
    if genai.generates(program) and not (is_folder or program.signature.is_causal_lm):
        return  # no library opens an encoder-decoder's one file
    files = {
        name: (json.dumps(fields, indent=2) + "\n").encode()
        for name, fields in _configs(job, parts, is_for_onnxruntime).items()
    }
    if not is_folder:  # the file is what was asked for, and it may lie among anything
        files = ownership.yielding(files, folder, job.path.name, list(files))
        for name in list(files):
            if (folder / name).exists() and not ownership.is_recorded(folder, name):
                del files[name]  # equal bytes do not make a user's file ours
    side_files.put(files, stage)
    has_tokenizer = ownership.tokenizer_files(stage) or ownership.users_tokenizer_files(
        folder, ownership.CONFIG
    )
    if is_folder and genai.generates(program) and not has_tokenizer:
        job.notices.append("The folder has no tokenizer. Pass tokenizer= to include one.")


def _configs(job: ExportJob, parts: Mapping[str, Program], is_for_onnxruntime: bool) -> dict[str, JsonObject]:
    program = job.program
    if program.metadata.hf_config is None:
        return {ownership.CONFIG: libraries.published_config(program)}
    config = {**(program.metadata.hf_config or {}), "architectures": [program.metadata.hf_class]}
    config.pop("quantization_config", None)  # that of a source's weights
    generation = program.metadata.generation_config
    if settings := getattr(job.module, "generation_config", None):  # users set their defaults on it
        generation = json.loads(settings.to_json_string())
    if generation:
        config = optimum.without_search_settings(config)
    configs = {ownership.CONFIG: config} | ({ownership.GENERATION_CONFIG: generation} if generation else {})
    if not (is_for_onnxruntime and genai.generates(program)) or genai.objection(
        program, is_folder=job.path.is_dir()
    ):
        return configs
    if not (program.signature.is_causal_lm or genai.takes_parts(parts)):
        job.notices.append(
            "onnxruntime-genai cannot run it: it needs both of the decoder's caches, and no mask."
        )
        return configs
    return configs | genai.configs(program, parts, generation or {})


def _respell_tokenizer(stage: Path, folder: Path) -> None:
    """Unless the user saved that very file there, which then stays as it is."""
    path = stage / ownership.TOKENIZER_CONFIG
    if not path.is_file() or ownership.has_content(folder / path.name, checksum_of(path)):
        return
    fields = json.loads(path.read_bytes())
    if (respelled := for_transformers_4(fields)) != fields:
        path.write_text(json.dumps(respelled, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

"""Batches from .npy and .npz files, which hold a model's inputs as it takes them."""

from __future__ import annotations

import itertools
import operator
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from fxquant.data import files
from fxquant.data.columns import folded
from fxquant.data.files import Source
from fxquant.data.samples import spread_over
from fxquant.errors import DataError, first_line, warn
from fxquant.runs.paging import default_folder

_LARGEST_UNMAPPED = 16 << 20  # bytes


@dataclass(frozen=True)
class Expected:
    """One input of a model. In `dims` a size that varies is a name or None; all but `name` may be unknown."""

    name: str
    dtype: torch.dtype | None = None
    dims: tuple[int | str | None, ...] | None = None
    is_optional: bool = False


def holds_arrays(sources: Iterable[Source]) -> bool:
    """Whether the sources are .npy or .npz files, or folders with no other data in them."""
    paths = [path for source in sources for path in files.matches(source)]
    inside = [file for path in paths for file in (files.files_in(path) if path.is_dir() else [path])]
    suffixes = {files.suffix_of(file) for file in inside if file in paths or file.stem.lower() != "readme"}
    return bool(suffixes & files.ARRAYS) and suffixes & files.KNOWN <= files.ARRAYS


def array_batches(
    sources: Source | Iterable[Source],
    inputs: Sequence[str | Expected] = (),
    *,
    batch_size: int = 1,
    samples: int | None = None,
    length: int | None = None,
) -> list[tuple[Tensor, ...] | dict[str, Tensor]]:
    """Batches for `fq.calibrate`, from files, folders or patterns. An array's first axis counts its samples.

    A .npz file's arrays go to the inputs of their names, and a .npy file's to the first input. `inputs` are
    the model's: names or `Expected`s. With them, arrays get the inputs'
    dtypes, a lone sample its batch axis, and a batch the size that the model fixes; and a .npy file may be
    named after its input. `samples` keeps so many, evenly spaced, and `length` cuts their first axis. Only
    what is kept is read into memory. Nothing is unpickled.
    """
    expected = [Expected(entry) if isinstance(entry, str) else entry for entry in inputs]
    batches = named_batches(sources, expected, batch_size=batch_size, samples=samples, length=length)
    return [tuple(batch.values()) if _are_positional(batch) and not expected else batch for batch in batches]


def named_batches(
    sources: Source | Iterable[Source],
    expected: Sequence[Expected],
    *,
    batch_size: int = 1,
    samples: int | None = None,
    length: int | None = None,
) -> list[dict[str, Tensor]]:
    """As `array_batches`, with each array under its input's name, or else its own."""
    fixed = [entry.dims[0] for entry in expected if entry.dims and isinstance(entry.dims[0], int)]
    size = fixed[0] if fixed else batch_size
    if size < 1 or (samples is not None and samples < 1):
        raise DataError("batch_size and samples must be at least 1.")
    counts = []
    groups = _groups(_paths(sources), expected)
    for group in groups:
        count = _count(_arrays(group, expected), group[0])
        if fixed and count % size:
            if count < size:
                raise DataError(f"{group[0]} has {count} samples, but the model takes {size} at a time.")
            warn(
                f"The model takes {size} samples at a time, so the last {count % size} of {group[0]} are left out."
            )
        counts.append(count // size if fixed else -(-count // size))
    batches = []
    dtypes = {entry.name: entry.dtype for entry in expected}
    chosen = spread_over(counts, None if samples is None else -(-samples // size))
    for part, places in itertools.groupby(chosen, key=operator.itemgetter(0)):
        arrays, path = _arrays(groups[part], expected), groups[part][0]
        for _, index in places:
            rows = {name: _rows(array, index * size, size, length) for name, array in arrays.items()}
            batches.append({name: _tensor(x, dtypes.get(name), name, path) for name, x in rows.items()})
    return batches


def _rows(array: np.ndarray, start: int, count: int, length: int | None) -> np.ndarray:
    array = array[start : start + count] if array.ndim else array
    if length is None or array.ndim < 2 or array.shape[1] <= length:
        return array
    warn(f"Rows of {array.shape[1]} tokens are cut to the sequence length, {length}.")
    return array[:, :length]


def _paths(sources: Source | Iterable[Source]) -> list[Path]:
    paths = []
    for source in [sources] if isinstance(sources, (str, os.PathLike)) else sources:
        if not (found := files.matches(source)):
            raise files.missing(source)
        for path in found:
            paths += files.choose(path, files.files_in(path), files.ARRAYS) if path.is_dir() else [path]
    if not paths:
        raise DataError("No .npy or .npz file was found. Pass such files, or a folder of them.")
    return paths


def _groups(paths: list[Path], expected: Sequence[Expected]) -> list[list[Path]]:
    """Files that make batches together: those of one folder that are named after inputs."""
    names = {folded(entry.name) for entry in expected}
    groups: dict[Path, list[Path]] = {}
    for path in dict.fromkeys(paths):
        is_named = path.suffix.lower() == ".npy" and folded(path.stem) in names
        groups.setdefault(path.parent if is_named else path, []).append(path)
    return list(groups.values())


def _load(path: Path, names: set[str]) -> dict[str, np.ndarray]:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {path.stem if folded(path.stem) in names else "arr_0": content}
        with content:
            return {
                member.filename.removesuffix(".npy"): _member(content, member)
                for member in content.zip.infolist()
            }
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        holds_objects = "pickle" in str(error) or "objects" in str(error)
        cause = "it is no array of plain numbers" if holds_objects else first_line(error)
        raise DataError(f"Cannot read {path} ({cause}). Write it with numpy.save or numpy.savez.") from error


def _member(archive: np.lib.npyio.NpzFile, member: zipfile.ZipInfo) -> np.ndarray:
    """A large array is unpacked to a file with no name, and mapped from there."""
    if member.file_size <= _LARGEST_UNMAPPED:
        return np.asarray(archive[member.filename])
    assert archive.zip is not None  # it is open
    folder = default_folder()
    if member.file_size > shutil.disk_usage(folder).free:
        raise OSError(f"{member.filename} has {member.file_size:,} bytes, more than is free in {folder}")
    with archive.zip.open(member) as source, tempfile.TemporaryFile(dir=folder) as file:
        is_first_version = npy.read_magic(source) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(source)
        if dtype.hasobject:
            raise ValueError("it holds objects")
        shutil.copyfileobj(source, file)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape, order="F" if is_fortran else "C")


def _are_positional(names: Iterable[str]) -> bool:
    names = list(names)
    return names == [f"arr_{index}" for index in range(len(names))]


def _arrays(group: list[Path], expected: Sequence[Expected]) -> dict[str, np.ndarray]:
    """The group's arrays under the names of the inputs, each with its batch axis."""
    entries = {folded(entry.name): entry for entry in expected}
    arrays = {name: array for path in group for name, array in _load(path, set(entries)).items()}
    if not expected:
        return arrays
    needed = [entry for entry in expected if not entry.is_optional]
    is_lone = len(arrays) == 1 == len(needed) and not entries.keys() & set(map(folded, arrays))
    if is_lone or (_are_positional(arrays) and len(arrays) <= len(expected)):
        pairs = list(zip(needed if is_lone else expected, arrays.values(), strict=False))
    else:
        entries |= {entry.name: entry for entry in expected}
        found = {name: entries.get(name) or entries.get(folded(name)) for name in arrays}
        pairs = [(entry, arrays[name]) for name, entry in found.items() if entry is not None]
    if lacking := [entry.name for entry in needed if all(entry is not other for other, _ in pairs)]:
        raise DataError(
            f"{group[0]} has no array for the input {lacking[0]!r}; it has {', '.join(arrays) or 'none'}. "
            f"Save one for each input, as in numpy.savez(file, **{{{lacking[0]!r}: ...}})."
        )
    if len(pairs) < len(arrays):
        unused = [name for name, array in arrays.items() if all(array is not other for _, other in pairs)]
        warn(f"The model has no input named {', '.join(map(repr, unused))}, so that is left out.")
    return {entry.name: _shaped(array, entry, group[0]) for entry, array in pairs}


def _shaped(array: np.ndarray, entry: Expected, path: Path) -> np.ndarray:
    if entry.dims is None:
        return array
    shape, rank = array.shape, len(entry.dims)
    if array.ndim == rank - 1:
        array = array[None]
    elif rank and array.ndim == rank + 1:  # a stack of batches
        array = array.reshape(shape[0] * shape[1], *shape[2:])
    sizes = zip(entry.dims[1:], array.shape[1:], strict=False)
    if array.ndim != rank or any(isinstance(dim, int) and dim != size for dim, size in sizes):
        wanted = ", ".join(str("any" if dim is None else dim) for dim in entry.dims)
        raise DataError(f"In {path}, {entry.name} has the shape {shape}, but the model takes ({wanted}).")
    return array


def _count(arrays: dict[str, np.ndarray], path: Path) -> int:
    counts = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise DataError(
            f"The arrays of {path} must all have the same number of samples on their first axis, "
            f"and at least one; they have {counts or 'none'}."
        )
    return max(counts.values())


def _tensor(array: np.ndarray, dtype: torch.dtype | None, name: str, path: Path) -> Tensor:
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise DataError(f"In {path}, {name} holds {array.dtype} values, not plain numbers.")
    tensor = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
    if dtype is None:  # NumPy's defaults, and its ways to save space, are not what models take
        is_wide = tensor.dtype in (torch.float64, torch.uint16, torch.uint32, torch.uint64, torch.int16)
        return (tensor.float() if tensor.is_floating_point() else tensor.long()) if is_wide else tensor
    converted = tensor.to(dtype)
    is_raw = tensor.dtype is torch.int16 or (tensor.dtype is torch.uint8 and tensor.dim() > 2)
    if dtype.is_floating_point and is_raw and "mask" not in name:
        raise DataError(
            f"In {path}, {name} holds {array.dtype} values, as raw images or sound do, but the model takes floats. "
            "Save them as float32, scaled and normalized as the model expects."
        )
    if not dtype.is_floating_point and not torch.equal(converted.to(tensor.dtype), tensor):
        raise DataError(f"In {path}, {name} holds {array.dtype} values that do not fit the model's {dtype}.")
    return converted

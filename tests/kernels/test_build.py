"""The cache of compiled kernels."""

import os
import shutil
from unittest import mock

import pytest

from fxquant.errors import FxQuantWarning
from fxquant.kernels import build, library_cache


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The libraries that get compiled. A copy of a real one stands in for the compiler's work."""
    try:
        real = build.load("portable").native._name
    except build.BuildError as error:
        pytest.skip(str(error))
    outputs = []
    monkeypatch.setattr(
        build, "compile_library", lambda _, flags, output, jobs: outputs.append(shutil.copyfile(real, output))
    )
    monkeypatch.setenv("FXQUANT_CACHE", str(tmp_path / "cache"))
    return outputs


def test_a_library_is_built_once_and_again_if_it_is_damaged(builds, tmp_path):
    build._load("portable", [])
    build._load("portable", [])
    assert len(builds) == 1
    (cached,) = (path for path in (tmp_path / "cache").iterdir() if path.suffix != ".sha256")
    truncated = cached.read_bytes()[:5000]
    cached.unlink()
    cached.write_bytes(truncated)
    assert build._load("portable", []).panel == 8 and len(builds) == 2
    build._load("portable", ["-DOTHER"])
    assert len(builds) == 3


def test_a_whole_library_that_does_not_load_is_built_again(builds, tmp_path):
    build._load("portable", [])
    (cached,) = (tmp_path / "cache").glob("*.so")
    cached.unlink()
    (foreign := tmp_path / cached.name).write_bytes(b"\x7fELF for another C library")
    with mock.patch.dict(os.environ, FXQUANT_CACHE=str(tmp_path / "shared")):
        assert library_cache.keep(foreign) == library_cache.find(foreign.name) is not None
        assert [build._load("portable", []).panel for _ in range(2)] == [8, 8] and len(builds) == 2


@pytest.mark.parametrize("shared", ["cache", "."])
def test_a_cache_that_others_could_write_is_not_used(builds, tmp_path, shared):
    build._load("portable", [])
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
    (tmp_path / shared).chmod(0o777)
    with pytest.warns(FxQuantWarning, match="only you can write"):
        assert not build._load("portable", []).native._name.startswith(str(tmp_path))


def test_someone_elses_cache_is_not_used(builds, tmp_path, monkeypatch):
    build._load("portable", [])
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(FxQuantWarning, match="someone else"):
        assert not build._load("portable", []).native._name.startswith(str(tmp_path))


def test_a_library_that_others_could_write_is_replaced(builds, tmp_path):
    build._load("portable", [])
    (cached,) = (tmp_path / "cache").glob("*.so")
    cached.chmod(0o666)
    build._load("portable", [])
    assert len(builds) == 2 and cached.stat().st_mode & 0o777 == 0o700


@pytest.mark.filterwarnings("error")
def test_the_cache_needs_no_chmod(builds, tmp_path, monkeypatch):
    monkeypatch.delenv("FXQUANT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "chmod", mock.Mock(side_effect=PermissionError))
    assert [build._load("portable", []).panel for _ in range(2)] == [8, 8] and len(builds) == 1


def test_a_cache_that_cannot_be_written_is_announced(builds, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.warns(FxQuantWarning, match="FXQUANT_CACHE"):
        assert build._load("portable", []).panel == 8


def test_a_wheels_library_needs_no_compiler_unless_it_is_stale_or_foreign(builds, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "PREBUILT", tmp_path)
    own, foreign = (tmp_path / build.library_name("portable", flags, False) for flags in ([], ["-DFOREIGN"]))
    shutil.copyfile(build.load("portable").native._name, own)
    foreign.write_bytes(b"\x7fELF for another C library")
    with mock.patch.dict(os.environ, CC="no-such-compiler"):
        assert build._load("portable", []).native._name == str(own) and not builds
    assert build._load("portable", ["-DOTHER"]).panel == build._load("portable", ["-DFOREIGN"]).panel == 8
    assert len(builds) == 2


def test_a_failed_build_gives_the_compilers_reason(tmp_path):
    try:
        compiler = build.find_compiler()
    except build.BuildError as error:
        pytest.skip(str(error))
    with pytest.raises(build.BuildError, match="no-such-flag"):
        build.compile_library(compiler, ["--no-such-flag"], tmp_path / "kernels.so")

"""The cache of compiled kernels."""

import shutil

import pytest

from fxquant.errors import FxQuantWarning
from fxquant.kernels import build


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The libraries that get compiled. A copy of a real one stands in for the compiler's work."""
    try:
        real = build.load("portable").native._name
    except build.BuildError as error:
        pytest.skip(str(error))
    outputs = []
    monkeypatch.setattr(
        build, "compile_library", lambda _, flags, output: outputs.append(shutil.copy(real, output))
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


def test_a_cache_that_cannot_be_written_is_announced(builds, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.warns(FxQuantWarning, match="FXQUANT_CACHE"):
        assert build._load("portable", []).panel == 8


def test_a_failed_build_gives_the_compilers_reason(tmp_path):
    try:
        compiler = build.find_compiler()
    except build.BuildError as error:
        pytest.skip(str(error))
    with pytest.raises(build.BuildError, match="no-such-flag"):
        build.compile_library(compiler, ["--no-such-flag"], tmp_path / "kernels.so")

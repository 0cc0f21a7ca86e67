"""Now and then, the streams' live values, so that a resumed run need not pass through the finished blocks."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fxquant.calibration.streams import Stream
from fxquant.runs import memory
from fxquant.runs.resume import ResumeLog, read_file, write_file

LEAST_SECONDS = 60.0  # between two snapshots
MOST_TIME_SHARE = 0.05
_BYTES_A_SECOND = 500e6
_INDEX = "places.pt"


class Snapshots:
    """Each process keeps its own latest. Without one the streams start from the inputs, to the same values."""

    def __init__(self, resume: ResumeLog, streams: Callable[[], Sequence[Stream]]) -> None:
        self.resume, self.streams = resume, streams
        self.start = time.monotonic()
        self.due = self.start + LEAST_SECONDS
        self.latest: Path | None = None

    def _folder(self) -> Path:
        resume, world = self.resume, self.resume.world
        assert resume.folder is not None
        share = f"{world.rank}-of-{world.size}-{memory.allowance().rows or 'whole'}"
        return resume.folder / f"streams-{resume.name}-{share}-at-{resume.steps}"

    def save_if_due(self) -> None:
        start = time.monotonic()
        if not self.resume.is_recording or start < self.due:
            return
        # A GPU fills more memory in a minute than a disk takes in that time.
        held = sum(self.streams()[0].store.used.values())
        if held / _BYTES_A_SECOND > MOST_TIME_SHARE * (start - self.start):
            return
        folder = self._folder()
        for index, stream in enumerate(self.streams()):
            for batch, live in enumerate(stream.live):
                write_file(
                    folder / f"{index}-{batch}.pt", {node.name: held.get() for node, held in live.items()}
                )
        write_file(folder / _INDEX, [stream.place for stream in self.streams()])
        self.discard()
        self.latest = folder
        self.due = time.monotonic() + max(LEAST_SECONDS, (time.monotonic() - start) / MOST_TIME_SHARE)

    def restore_if_here(self) -> None:
        if not self.resume.is_recording or (places := read_file((folder := self._folder()) / _INDEX)) is None:
            return
        for index, (stream, place) in enumerate(zip(self.streams(), places, strict=True)):
            nodes = {node.name: node for node in stream.program.graph.nodes}
            restored = []
            for batch in range(len(stream)):
                if (values := read_file(folder / f"{index}-{batch}.pt", stream.device)) is None:
                    return
                restored.append({nodes[name]: stream.store.hold(value) for name, value in values.items()})
            stream.place, stream.live = place, restored
        self.discard()
        self.latest = folder

    def discard(self) -> None:
        if self.latest is not None:
            shutil.rmtree(self.latest, ignore_errors=True)

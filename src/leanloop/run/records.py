"""What a run writes besides checkpoints: its logs and its summary."""

import json
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from leanloop import __version__
from leanloop.memory import gpu
from leanloop.memory.monitor import MemoryMonitor
from leanloop.memory.rows import Row, added_parts, append_row, breakdown, device_peak
from leanloop.run.checkpoints import Checkpoints
from leanloop.run.evidence import PeakFile
from leanloop.run.live_report import LiveReport
from leanloop.run.loggers import Logger, Loggers
from leanloop.run.logs import memory_rows
from leanloop.run.pictures import save_picture
from leanloop.run.progress import Progress
from leanloop.run.provenance import command_line
from leanloop.run.world import World
from leanloop.store.files import read_json, read_rows, to_json, write_json, writing
from leanloop.store.outputs import (
    PICTURES,
    copy_foreign_aside,
    own_names,
    record,
    refuse_foreign,
    start_log,
)
from leanloop.store.upgrade import FORMAT_VERSION
from leanloop.system.errors import UserError
from leanloop.system.nested import as_overrides
from leanloop.system.transcript import transcript

_LOGS = ("memory.jsonl", "metrics.jsonl", "skipped.csv")
_FILES = ("summary.json", *_LOGS)


class Records:
    """Writes nothing until `start`, so that a refused resume leaves the run as it was."""

    def __init__(self, folder: Path, monitor: MemoryMonitor, world: World, git: Row | None) -> None:
        self.folder, self.monitor, self._world = folder, monitor, world
        self.facts: dict[str, Any] = {}  # for the summary
        self.fitted: Mapping[str, Any] = {}  # the settings that were changed to fit the memory
        self._loggers: Loggers | None = None
        self._has_started = False
        self._helpers: list[PeakFile | LiveReport] = []  # that write while the run goes on
        self._git = git
        self._started = time.monotonic()

    def status(self) -> str | None:
        """How the run last ended."""
        return read_json(self.folder / "summary.json").get("status")

    def start(self, progress: Progress, write_settings: Callable[[], None], live: bool) -> None:
        """Drop what was logged after the checkpoint: those steps are about to happen again."""
        self._world.from_main(lambda: self._reset_files(progress, write_settings))
        if self._world.is_main and not self._has_started:
            self._helpers = [PeakFile(self.folder, self.monitor)]
            self._helpers += [LiveReport(self.folder, self.monitor)] * live
            self.monitor.listeners += [helper.tick for helper in self._helpers]
        self._has_started = True
        transcript.start()
        self.monitor.step = progress.step
        self.monitor.write_to(self.folder / "memory.jsonl")

    def start_loggers(self, makers: Mapping[str, Callable[[], Logger]], params: Row) -> None:
        if makers and not self._loggers:  # a run that starts over keeps its trackers
            self._loggers = Loggers(makers, params)

    def log(self, split: str, step: int, values: dict[str, float]) -> None:
        if self._world.is_main:
            row = {"step": step, "split": split, **values}
            append_row(self.folder / "metrics.jsonl", json.loads(to_json(row)))
            if self._loggers:
                metrics = {f"{split}/{name}": float(value) for name, value in values.items()}
                self._loggers.send("log_metrics", metrics | self._memory_by_part(), step)

    def log_image(self, name: str, step: int, images: Any) -> None:
        if self._world.is_main and len(images):
            grid = save_picture(images, self.folder / PICTURES, f"{name}_{step:06}")
            if self._loggers:
                self._loggers.send("log_image", name, grid, step)

    def write_summary(self, status: str, progress: Progress, **results: Any) -> None:
        if not self._world.is_main:
            return
        peaks: dict[int, int] = {self._world.rank: self.monitor.peak_bytes}
        on_device = 0
        for row in memory_rows(self.folder / "memory.jsonl"):  # other ranks, and earlier starts
            on_device = max(on_device, device_peak(row))
            peaks[row["rank"]] = max(peaks.get(row["rank"], 0), row["peak_bytes"])
        here = [rank for rank, leader in enumerate(self._world.leaders) if leader == 0]
        summary = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "steps": progress.step,
            "best_step": progress.best_step,
            **{f"val_{name}": value for name, value in (progress.best or {}).items()},
            "peak_bytes": sum(peaks.get(rank, 0) for rank in here),
            "peak": self.monitor.peak,
            "device_peak_bytes": on_device or None,
            "device_holders": self.monitor.diagnosis.device_holders(),
            "findings": self.monitor.findings,
            **results,
            "fitted": as_overrides(self.fitted),
            "ranks": self._world.size,
            "seconds": time.monotonic() - self._started,
            "sampling_seconds": self.monitor.sampling_seconds,
            **self.facts,
            "command": command_line(),
            "git": self._git,
            "versions": {"leanloop": __version__, "python": platform.python_version()}
            | {name: version(name) for name in ("torch", "torchvision", "numpy", "pillow")},
        }
        copy_foreign_aside(self.folder, "summary.json")
        write_json(self.folder / "summary.json", summary)

    def close(self) -> None:
        """Record the finished logs, and tell the trackers how the run ended."""
        for helper in self._helpers:
            helper.close()
        if self._has_started and self._world.size == 1:  # another rank may still append to them
            with suppress(OSError):
                for name in _LOGS:
                    record(self.folder / name)
        if self._loggers:
            self._loggers.close(self.status() or "failed")

    def _memory_by_part(self) -> dict[str, float]:
        row = breakdown(self.monitor.sampler.latest)
        sizes = added_parts(row) | {"held": row["held_bytes"], "peak": self.monitor.peak_bytes}
        if device := gpu.read(gpu.current()):
            sizes["device"] = device["allocated_bytes"]
        return {f"memory/{part}_bytes": size for part, size in sizes.items()}

    def _reset_files(self, progress: Progress, write_settings: Callable[[], None]) -> None:
        def is_kept(row: Row) -> bool:
            is_score = row.get("split") == "val" or row.get("stage") == "validation"
            last = progress.validated_step if is_score else progress.step
            is_earlier = "step" in row and row["step"] <= last
            return progress.step > 0 and row.get("split") != "test" and is_earlier

        write_settings()
        copy_foreign_aside(self.folder, *_FILES)
        (self.folder / "summary.json").unlink(missing_ok=True)  # it describes an ended run
        if not progress.step:  # starting over, perhaps on repaired data
            (self.folder / "skipped.csv").unlink(missing_ok=True)
        for name in ("memory.jsonl", "metrics.jsonl"):
            _keep_rows(self.folder / name, is_kept)
        for path in filter(None, (transcript.path, *(self.folder / name for name in _LOGS))):
            start_log(path)


def refuse_foreign_files(folder: Path, *more: str) -> None:
    if Checkpoints(folder).existing():  # reading them shows whose they are
        return
    refuse_foreign(folder, *more, *_FILES)
    if own_names(folder) & {"memory.jsonl", "metrics.jsonl"} == {"memory.jsonl"}:
        raise UserError(f"{folder} holds the log of leanloop watch. Choose another run_dir.")


def _keep_rows(path: Path, keep: Callable[[Row], bool]) -> None:
    with writing(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in read_rows(path) if keep(row))

"""Gathering what the probes of a process tree have found, and putting it into sentences."""

import json
import multiprocessing
import os
import shutil
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..findings import LEAST_BYTES, LEAST_FILES, Finding, Forecast, amount_of
from ..sizes import MIB, format_size
from ..terms import term
from . import probe

Report = dict[str, Any]
MOST_REPORTS = 256  # new workers for each epoch would add up
LEAST = dict.fromkeys(("bytes", "shared", "device"), LEAST_BYTES) | {"files": LEAST_FILES}
LAUNCH_SECONDS = 20  # within which a launcher such as torchrun has started the program
LEAST_COPIED = 32 * MIB
# Growth for less than the first share of a process's life needs other evidence. Growth that has
# ended is reported only if it lasted for the second.
BRIEF, MOST = 0.15, 0.5
_PARTS = {"shared": "shared", "device": "device", "files": "open_files"}
_WHOSE = {"shared": "shared memory's", "device": "the device's", "files": "the open files'"}

# The first of these that is in one of a culprit's traits decides the advice.
ADVICE = {
    "cycle": "itertools.cycle keeps every item to replay it. Loop over the loader again instead.",
    "FigureManager": "pyplot keeps each figure until plt.close(figure).",
    "traceback": "An exception keeps the variables of all its frames. Keep str(error) instead.",
    "graph": "A tensor keeps its graph. Keep its item() or detach(), or use torch.no_grad().",
    "hook": "A hook fills it. Call remove() on the hook's handle, or clear it after each use.",
    "batch": "Each kept tensor from a worker holds shared memory and a file. Keep a clone() of it.",
    "slice": "A slice keeps its whole storage alive. Keep a clone() or a copy() of it.",
    "Handler": "A logger keeps each handler until removeHandler(). Add it once.",
    "FileIO": "Close each file when it has been read.",
    "_lru_cache_wrapper": "Use functools.lru_cache with a maxsize that fits.",
    "Queue": "It is filled faster than it is emptied. Give it a maxsize, or wait for its work.",
    "worker": "Each worker fills a copy of its own. Bound it, or keep one cache in a mapped file.",
    "device": "Move what you keep to the CPU, or keep running totals.",
    "": "Keep running totals instead, clear or reset it once it is used, or bound its length.",
}


class Explanation(NamedTuple):
    part: str
    finding: Finding
    stands_alone: bool  # whether it is sure enough without a rise in the part's own floor
    seconds: float  # for how long it has grown


class _Invitation(NamedTuple):
    """Unpickling it starts a probe, which is how a spawned worker gets one."""

    folder: str
    reader: int

    def __reduce__(self) -> tuple[Any, ...]:
        return probe.attach, tuple(self)


class Diagnosis:
    def __init__(self, main: int) -> None:
        self.folder = os.path.join(tempfile.gettempdir(), f"leanloop-{uuid.uuid4().hex}")
        self._main, self._started = main, time.time()
        self._reports: dict[int, Report] = {}

    def start(self) -> None:
        """For a monitor inside the tree. `leanloop watch` starts the probes from outside."""
        probe.attach(self.folder, os.getpid())
        _inherited()[self.folder] = _Invitation(self.folder, os.getpid())

    def stop(self) -> None:
        self.read()
        self.set_setting_up(False)
        probe.detach(self.folder)
        _inherited().pop(self.folder, None)
        shutil.rmtree(self.folder, ignore_errors=True)

    def end_of_stage(self, stage: str) -> None:
        if own := self._own_probe():
            own.trends.stages.append((time.time(), stage))

    def set_setting_up(self, is_setting_up: bool) -> None:
        """What a set-up allocates is no leak, so no census need be spent on it."""
        if own := self._own_probe():
            own.is_setting_up = is_setting_up

    def look_now(self) -> None:
        if own := self._own_probe():
            own.look_now()

    def _own_probe(self) -> probe.Probe | None:
        return probe.current() if self._main == os.getpid() else None

    def read(self) -> None:
        for file in Path(self.folder).glob("*.json"):
            with suppress(OSError, ValueError):
                taken = file.replace(file.with_suffix(".read"))
                self._reports[int(file.stem)] = json.loads(taken.read_bytes())
                taken.unlink()
        if own := self._own_probe():
            self._reports[self._main] = own.report
        for pid in [pid for pid in self._reports if pid != self._main][:-MOST_REPORTS]:
            del self._reports[pid]

    @property
    def settled(self) -> float:
        """When the program last imported much. Its workers and later helpers do not count."""
        first = (r for r in self._reports.values() if r["born"] < self._started + LAUNCH_SECONDS)
        return float(max((r["settled"] for r in first if not r["is_worker"]), default=0))

    def copied_since(self, moment: float, pids: list[int]) -> int:
        """About the most that these workers' walks have copied since then, or are about to."""
        walks = (walk for pid in pids for walk in self._reports.get(pid, {}).get("walks", []))
        return sum(size for size, ended in walks if ended > moment)

    def explanations(self, forecast: Forecast) -> list[Explanation]:
        """The best one for each part."""
        reports = list(self._reports.values())
        found = [(r["copied"]["size"], r, r["copied"]) for r in reports if r.get("copied")]
        found += [(s["gain"], r, s) for r in reports for s in r["suspects"]]
        best: dict[str, Explanation] = {}
        for _, report, suspect in sorted(found, key=lambda each: -each[0]):
            # The other workers that do the same at the same time.
            peers = [
                other
                for _, r, other in found
                if (other["culprit"], other.get("measure"))
                == (suspect["culprit"], suspect.get("measure"))
                and (r["pid"] == self._main) == (report["pid"] == self._main)
                and r["born"] <= report["seen"]
                and report["born"] <= r["seen"]
            ]
            explain = _growing if "measure" in suspect else _copied
            one = explain(suspect, report, peers, report["pid"] == self._main, forecast)
            earlier = one and best.get(one.part)
            if one and (not earlier or one.stands_alone > earlier.stands_alone):
                best[one.part] = one
        return list(best.values())

    def without_a_name(self, part: str) -> str | None:
        """What the heap says of growth that a search has found no variable for."""
        if not (heap := self._heap_of(part)):
            return None
        if heap["is_filling"]:
            return (
                "Memory that was reserved earlier, as by np.zeros or torch.empty, is being filled."
            )
        if heap["is_mostly_holes"]:
            return (
                "No Python object explains it. Most of it is free memory in a fragmented heap, "
                "which MALLOC_MMAP_THRESHOLD_=65536 or another allocator gives back."
            )
        return (
            "No Python object that can be seen explains it, so it is probably native memory that "
            "is in use, as when a C library leaks. A profiler such as memray shows the call."
        )

    def will_level_off(self, part: str, room: int) -> bool:
        """Whether a part only fills what it has reserved, or a few holes, and that fits."""
        return 0 < self._heap_of(part).get("to_come", 0) < room

    def _heap_of(self, part: str) -> dict[str, int]:
        is_main, reports = part == "main", self._reports.values()
        heaps = [
            r["heap"] for r in reports if r.get("heap") and (r["pid"] == self._main) == is_main
        ]
        return (
            max(heaps, key=lambda each: each["gain"])
            if heaps and part in ("main", "workers")
            else {}
        )


def _copied(
    copy: Report, report: Report, peers: list[Report], is_main: bool, forecast: Forecast
) -> Explanation:
    size, count = sum(each["size"] for each in peers), len(peers)
    fix = (
        f"Use {term('storage')}=mmap."
        if "PackedList" in copy["traits"]
        else "Keep it in a leanloop.PackedList, as leanloop.pack(dataset) does."
    )
    message = (
        f"{_subject(copy)} is being copied by {_workers(count)}: {format_size(size)} so far, about "
        f"{format_size(copy['whole'] * count)} once all of it has been read. {fix}"
    )
    seconds = report["seen"] - report["born"]
    return Explanation("workers", _finding("workers", copy, message), size >= LEAST_COPIED, seconds)


def _growing(
    suspect: Report, report: Report, peers: list[Report], is_main: bool, forecast: Forecast
) -> Explanation | None:
    measure, traits = suspect["measure"], list(suspect["traits"])
    part = _PARTS.get(measure, "main" if is_main else "workers")
    seconds = suspect["end"] - suspect["start"]
    if report["is_worker"]:  # its first census comes late, so count back at the same rate
        whole = seconds * suspect["size"] / suspect["gain"]
        seconds = max(seconds, min(whole, suspect["end"] - report["settled"]))
    began = min(report["settled"], suspect["start"])  # data may be loaded before the last import
    life = max(report["seen"], time.time() if is_main else 0) - began
    share_of_life = seconds / max(seconds, life)
    if suspect["is_level"] and not _stays_once_level(suspect, report, share_of_life):
        return None

    rate = sum(60 * each["gain"] / (each["end"] - each["start"]) for each in peers)
    where = f" in {_workers(len(peers))}" if report["is_worker"] else ""
    in_all, whose = (" in all", "their") if len(peers) > 1 else ("", "this process's")
    share = suspect["gain"] / suspect["measured"]
    of_growth = f"{share:.0%} of {_WHOSE.get(measure, whose)} growth"
    if suspect["is_level"]:
        size = amount_of(part, sum(each["size"] for each in peers))
        trend = f"has grown{where} to {size}{in_all}, {of_growth}, and has levelled off."
    else:
        trend = f"grows{where} by {amount_of(part, rate)} a minute{in_all}, {of_growth}, "
        trend += f"and {forecast(part, rate / share)}."
    if suspect["others"]:
        trend += f" Also growing: {', '.join(suspect['others'])}."
    if suspect["holes"] > suspect["gain"]:
        trend += " The rest is holes in the heap between its items."
    if suspect["during"] and not report["is_worker"]:
        trend += f" It grows only during {suspect['during']}."
    traits += ["batch"] * (measure in ("shared", "files") and "Storage" in traits)
    traits += ["worker"] * report["is_worker"] + [measure, ""]
    fix = next(text for trait, text in ADVICE.items() if any(trait in each for each in traits))
    is_large = rate * seconds / 60 >= LEAST[measure]
    # A leak in main() is freed when that returns, which may be a while before the program ends.
    has_lasted = suspect["has_ended"] and share_of_life >= MOST
    is_sure = is_large and share_of_life >= BRIEF and (has_lasted or not suspect["shrank"])
    finding = _finding(part, suspect, f"{_subject(suspect)} {trend} {fix}")
    return Explanation(part, finding, is_sure, seconds)


def _stays_once_level(suspect: Report, report: Report, share_of_life: float) -> bool:
    if suspect["is_bounded"]:
        return False
    if not (suspect["goes_on"] or report["is_worker"]):  # a set-up filled it, or training has ended
        return share_of_life >= MOST
    # It has levelled off only because it holds the whole data set.
    return report["is_worker"] or bool({"dataset", "_lru_cache_wrapper"} & set(suspect["traits"]))


def _subject(name: Report) -> str:
    place = name["location"] and f"{',' if '; class' in name['what'] else ';'} {name['location']}"
    return f"{name['culprit']} ({name['what']}{place or ''})"


def _workers(count: int) -> str:
    return f"each of {count} workers" if count > 1 else "a worker"


def _finding(part: str, name: Report, message: str) -> Finding:
    return Finding(
        kind=f"{part}_growth", message=message, culprit=name["culprit"], location=name["location"]
    )


def _inherited() -> dict[str, Any]:
    """What `multiprocessing` hands to each process that it starts."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]

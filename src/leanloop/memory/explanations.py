"""What the probes say of growth, in sentences."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from .findings import LEAST_BYTES, LEAST_FILES, Finding, Forecast, amount_of
from .highest import described_as
from .sizes import MIB, format_size
from .terms import term

Report = dict[str, Any]  # the latest news of one process
LEAST = dict.fromkeys(("bytes", "shared", "device"), LEAST_BYTES) | {"files": LEAST_FILES}
LEAST_COPIED = 32 * MIB
# Growth for less than the first share of a process's life needs other evidence. Growth that has
# ended is reported only if it lasted for the second.
BRIEF, MOST = 0.15, 0.5
_PARTS = {"shared": "shared", "device": "device", "files": "open_files"}
_WHOSE = {"shared": "shared memory's", "device": "the device's", "files": "the open files'"}

# The first of these that is in one of a culprit's traits decides the advice.
ADVICE = {
    "gc off": "The collector is switched off. Break the cycle, or call gc.collect() now and then.",
    "garbage": "The collector comes too late, since it counts objects and not bytes. Break the "
    "cycle, or call gc.collect() now and then.",
    "handles": "Its items are small, but hold memory outside Python. Close each one after its use, "
    "or keep only the last few.",
    "EvalLoopContainer": "The Trainer keeps every output for compute_metrics. Reduce them with "
    "preprocess_logits_for_metrics, or set batch_eval_metrics=True.",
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
    rate: float = 0  # in a minute, if it still grows


def best_for_each_part(
    reports: Collection[Report], main: int, forecast: Forecast
) -> list[Explanation]:
    best: dict[str, Explanation] = {}
    found = [(each["copied"]["size"], _copied(each)) for each in reports if "copied" in each]
    for report in reports:
        for suspect in report["suspects"]:
            peers, is_main = _peers(suspect, report, reports, main), report["pid"] == main
            if one := _growing(suspect, report, peers, is_main, forecast):
                found.append((suspect["gain"] * len(peers), one))
    for _, one in sorted(found, key=lambda each: (each[1].stands_alone, each[0]), reverse=True):
        best.setdefault(one.part, one)
    return list(best.values())


def of_the_heap(heap: dict[str, int]) -> str:
    if heap["is_filling"]:
        return "Memory that was reserved earlier, as by np.zeros or torch.empty, is being filled."
    if heap["is_mostly_holes"]:
        return (
            "No Python object explains it. Most of it is free memory in a fragmented heap, "
            "which MALLOC_MMAP_THRESHOLD_=65536 or another allocator gives back."
        )
    return (
        "No Python object that can be seen explains it, so it is probably native memory that "
        "is in use, as when a C library leaks. A profiler such as memray shows the call."
    )


def _peers(suspect: Report, own: Report, reports: Collection[Report], main: int) -> list[Report]:
    """The same variable in each worker that lived at the same time."""
    return [
        other
        for report in reports
        for other in report["suspects"]
        if (other["culprit"], other["measure"]) == (suspect["culprit"], suspect["measure"])
        and (report["pid"] == main) == (own["pid"] == main)
        and report["born"] <= own["seen"]
        and own["born"] <= report["seen"]
    ]


def _copied(report: Report) -> Explanation:
    copy = report["copied"]
    size, count = copy["size"], copy["workers"]
    message = (
        f"{_subject(copy)} is being copied by {_workers(count)}: {format_size(size)} so far, about "
        f"{format_size(copy['whole'] * count)} once all of it has been read. "
        f"{_how_to_pack(copy['traits'])}"
    )
    seconds = report["seen"] - report["born"]
    return Explanation("workers", _finding("workers", copy, message), size >= LEAST_COPIED, seconds)


def _how_to_pack(traits: list[str]) -> str:
    if "PackedList" in traits:
        return f"Use {term('storage')}=mmap."
    if "DataFrame" in traits:
        return 'Keep leanloop.PackedList(frame.to_dict("records")) in place of the DataFrame.'
    if "Series" in traits:
        return "Keep leanloop.PackedList(series.tolist()) in place of the Series."
    if "mapping" in traits:
        return "Keep its values in a leanloop.PackedList, and look them up by position."
    return "Keep it in a leanloop.PackedList, as leanloop.pack(dataset) does."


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
        trend = f"grows{where} by {amount_of(part, rate)} a minute{in_all}, {of_growth}"
        trend += f", and {ahead}." if (ahead := forecast(part, rate / share)) else "."
    if suspect["others"]:
        trend += f" Also growing: {', '.join(suspect['others'])}."
    if suspect["holes"] > suspect["gain"]:
        trend += " The rest is holes in the heap between its items."
    if suspect["during"] and not report["is_worker"]:
        trend += f" It grows only during {suspect['during']}."
    traits += ["batch"] * (measure in ("shared", "files") and "Storage" in traits)
    traits += ["worker"] * report["is_worker"] + [measure, ""]
    fix = next(text for trait, text in ADVICE.items() if any(trait in each for each in traits))
    is_large = rate * (1 + len(suspect["others"])) * seconds / 60 >= LEAST[measure]
    # A leak in main() is freed when that returns, which may be a while before the program ends.
    has_lasted = suspect["has_ended"] and share_of_life >= MOST
    is_sure = is_large and share_of_life >= BRIEF and (has_lasted or not suspect["shrank"])
    finding = _finding(part, suspect, f"{_subject(suspect)} {trend} {fix}")
    return Explanation(part, finding, is_sure, seconds, 0 if suspect["is_level"] else rate / share)


def _stays_once_level(suspect: Report, report: Report, share_of_life: float) -> bool:
    if suspect["is_bounded"]:
        return False
    if not (suspect["goes_on"] or report["is_worker"]):  # a set-up filled it, or training has ended
        return share_of_life >= MOST
    # It has levelled off only because it holds the whole data set.
    return report["is_worker"] or bool({"dataset", "_lru_cache_wrapper"} & set(suspect["traits"]))


def _subject(name: Report) -> str:
    return f"{name['culprit']} ({described_as(name['what'], name['location'])})"


def _workers(count: int) -> str:
    return f"each of {count} workers" if count > 1 else "a worker"


def _finding(part: str, name: Report, message: str) -> Finding:
    return Finding(
        kind=f"{part}_growth", message=message, culprit=name["culprit"], location=name["location"]
    )

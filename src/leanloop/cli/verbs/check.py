"""leanloop check: decode every image of a data set and report what is wrong with it."""

import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate
from torch.utils.data import Dataset

from leanloop.config.schema import Config, TaskKind
from leanloop.data import storage
from leanloop.data.order import one_pass
from leanloop.data.packed import PackedList
from leanloop.data.renewal import RenewablePool
from leanloop.data.seeding import like_a_worker, seed_position
from leanloop.data.skipped import refuse_many
from leanloop.data.source import Unreadable
from leanloop.memory.tree import read_tree
from leanloop.parts.data import workers_for
from leanloop.run.guard import Guard
from leanloop.run.plots import sheet, short
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import write_bytes, write_csv, write_json
from leanloop.store.outputs import refuse_foreign
from leanloop.system.console import first_few, log, plain, progress_bar
from leanloop.system.errors import Failure, UserError
from leanloop.system.masking import scrubbed
from leanloop.system.nested import with_texts
from leanloop.training.fit.decoding import sample_decoding
from leanloop.training.fit.footprint import Footprint
from leanloop.training.fit.passes import fitted_pass
from leanloop.training.recipe import Recipe
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.framing import Framing
from leanloop.vision.images.index import FileCounts, Listing
from leanloop.vision.images.labels import Labelled, classes_in, target_of
from leanloop.vision.images.notes import Notes, as_typed
from leanloop.vision.images.reading import Reader, read_for_training
from leanloop.vision.images.transforms import TrainTransform

IMBALANCE = 3  # the ratio of the largest class to the smallest that is worth a warning
LISTED = 20  # warnings of one kind; samples.csv has them all
SHEET_TILES = 48
FILES_A_VISIT = 16


class Verdict(NamedTuple):
    ok: bool
    note: str
    size: tuple[int, int] = (0, 0)
    digest: int = 0


def main(cfg: Config, recipe: Recipe, guard: Guard) -> None:
    if cfg.data.source != "folder":
        raise UserError(
            f"check reads image folders, not data.source={cfg.data.source}. "
            "Name one with data=folder data.root=DIR."
        )
    out = choose_run_dir(cfg.run_dir, "check")
    refuse_foreign(out, "check.json", "samples.csv", "contact_sheet.png")
    notes = Notes()
    report: dict[str, Any] = {"trainable": False, "error": None, "warnings": notes.warnings}
    try:
        _check(cfg, recipe.label_kind(cfg) or "classification", guard, out, report, notes)
        report["trainable"] = True
    except UserError as refusal:
        report["error"] = str(refusal)
        raise
    finally:
        offered = [{"message": why, "overrides": as_typed(how)} for why, how in notes.suggestions]
        report |= {"origin": notes.origin, "suggestions": offered}
        for key in ("error", "warnings", "origin", "suggestions"):  # these may name data.root
            report[key] = with_texts(report[key], scrubbed)
        write_json(out / "check.json", report)
        log.info(f"The details are in {out}")
    log.info("This folder can be trained on.")


def _check(
    cfg: Config, kind: TaskKind, guard: Guard, out: Path, report: dict[str, Any], notes: Notes
) -> None:
    reader = Reader(read_for_training, cfg.data, kind)
    listing, counted = reader(notes)
    notes.suggestions = reader.tried(notes.suggestions)
    try:
        _decode(cfg, guard, out, report, listing, counted)
    finally:
        notes.log()
    for suggestion in notes.suggestions:
        log.info(str(suggestion))


def _decode(
    cfg: Config,
    guard: Guard,
    out: Path,
    report: dict[str, Any],
    listing: Listing,
    counted: FileCounts,
) -> None:
    kind, found = listing.kind, listing.notes.warnings
    prefix = "".join(f"{part}/" for part in listing.base.relative_to(listing.root.path).parts)
    files = PackedList(file._replace(path=prefix + file.path) for file, _ in listing.entries())
    verdicts = PackedList(_inspect_all(cfg, guard, listing.root.path, files))
    copies, report["duplicates"] = _duplicates(files, verdicts, found)

    def rows() -> Iterator[tuple[str, ...]]:
        for n, (file, verdict) in enumerate(zip(files, verdicts, strict=True)):
            note = "; ".join(filter(None, (verdict.note, copies.get(n))))
            yield *file[:3], "ok" if verdict.ok else "skipped", note
        for path, label, split, _ in listing.leaking():
            yield prefix + path, label, split, "skipped", "its twin or its group is held out"

    write_csv(out / "samples.csv", ("path", "label", "split", "status", "note"), rows())
    counts, unreadable = _count(files, verdicts, kind, counted, found)
    broken = unreadable.total()
    report |= {"classes": counted.classes, "counts": counts, "skipped": broken}
    lines = [[plain(name), *(counts[split][name] for split in counts)] for name in counted.classes]
    heading = "target" if kind == "regression" else "class"
    log.info(tabulate(lines, [heading, *counts], intfmt=",", disable_numparse=[0]))

    for split, size in counted.sizes.items():
        refuse_many(cfg.data.max_skipped, unreadable[split], size, f"{split} images")
    if broken and cfg.data.on_error == "fail":
        raise UserError(f"{broken} images are unreadable. Fix them, or use data.on_error=skip.")
    readable = sum(any(counts[split][name] for split in counts) for name in counted.classes)
    if readable < 2 and kind == "classification":
        raise UserError("Fewer than two classes have a readable image. Fix the broken files.")
    if kind != "regression" and not (cfg.loader.balanced or cfg.task.class_weights):
        found += _imbalance(counts["train"], kind)
    report["sizes"] = _sizes(verdicts)
    for side, sizes in report["sizes"].items():
        log.info("Image {}: {min} to {max}, median {median}".format(side, **sizes))
    write_bytes(out / "contact_sheet.png", _contact_sheet(cfg, listing.root.path, files, verdicts))


@dataclass
class _Inspector(Dataset[list[Verdict] | Failure]):
    root: Path
    files: PackedList[Labelled]
    rules: PixelRules

    def __post_init__(self) -> None:
        self._tree = storage.tree_of(self.root)  # which a spawned worker then has too

    def __getitem__(self, span: range) -> list[Verdict] | Failure:
        names = [self.files[n].path for n in span]
        try:
            with storage.prefetching(self.root, names):
                return [self._inspect(f"{self.root}/{name}") for name in names]
        except Failure as error:
            return error

    def _inspect(self, path: str) -> Verdict:
        try:
            picture = Picture(path, self.rules)
            picture.decode(shrink=8)  # every byte is still decoded
        except Unreadable as problem:
            return Verdict(False, problem.reason)
        digest = int.from_bytes(hashlib.sha256(picture.content).digest()[:8]) or 1
        return Verdict(True, "", picture.size, digest)


def _inspect_all(
    cfg: Config, guard: Guard, root: Path, files: PackedList[Labelled]
) -> Iterator[Verdict]:
    inspector, total = _Inspector(root, files, PixelRules.of(cfg.data)), len(files)
    held, decoding = read_tree().held, sample_decoding(str(root), files, side=1)
    footprint = Footprint(guard.room(held), held, held, {"all": total}, {"all": decoding})
    cfg = cfg.replace({"loader.batch_size": FILES_A_VISIT})
    with (
        fitted_pass(cfg, footprint, guard, "decoding") as cfg,
        closing(
            RenewablePool(inspector, workers_for(cfg), cfg.loader.timeout, None, guard.workers)
        ) as pool,
        progress_bar("Decoding", total=total, unit=" images") as bar,
    ):
        for verdicts in pool.map(one_pass(total, cfg.loader.batch_size)):
            if isinstance(verdicts, Failure):
                raise verdicts
            yield from verdicts
            bar.update(len(verdicts))


def _duplicates(
    files: PackedList[Labelled], verdicts: PackedList[Verdict], found: list[str]
) -> tuple[dict[int, str], list[list[str]]]:
    """A note for each file that has a copy, and the groups that span classes or splits."""
    digests = np.fromiter((verdict.digest for verdict in verdicts), np.uint64)
    values, counts = np.unique(digests, return_counts=True)
    groups = defaultdict(list)
    for n in np.flatnonzero(np.isin(digests, values[(counts > 1) & (values > 0)])).tolist():
        groups[int(digests[n])].append(n)
    notes: dict[int, str] = {}
    harmful = []
    for members in groups.values():
        paths, labels, splits, _ = zip(*(files[n] for n in members), strict=True)
        notes |= dict.fromkeys(members, f"identical to {paths[0]}")
        notes[members[0]] = f"identical to {paths[1]}"
        differing = {"have conflicting labels": labels, "leak across splits": splits}
        if faults := [fault for fault, values in differing.items() if len(set(values)) > 1]:
            harmful.append(list(paths))
            if len(harmful) <= LISTED:
                found.append(f"Identical files {' and '.join(faults)}: {first_few(paths)}.")
    if len(harmful) > LISTED:
        found.append(f"{len(harmful) - LISTED:,} more groups of identical files are in check.json.")
    return notes, harmful


def _count(
    files: PackedList[Labelled],
    verdicts: PackedList[Verdict],
    kind: TaskKind,
    counted: FileCounts,
    found: list[str],
) -> tuple[dict[str, Counter[str]], Counter[str]]:
    """Readable images by split and class, and broken ones by split. Those are named in `found`."""
    counts: dict[str, Counter[str]] = {split: Counter() for split in counted.counts}
    broken = Counter[str]()
    for file, verdict in zip(files, verdicts, strict=True):
        names = classes_in(kind, file.label)
        if kind == "regression":
            names = list(
                compress(counted.classes, np.isfinite(target_of(kind, file.label, {})).tolist())
            )
        for name in names:
            counts[file.split][name] += verdict.ok
        broken[file.split] += not verdict.ok
        if not verdict.ok and broken.total() <= LISTED:
            found.append(plain(f"{file.path} is skipped: {verdict.note}."))
    if broken.total() > LISTED:
        found.append(f"{broken.total() - LISTED:,} more files are skipped. See samples.csv.")
    return counts, broken


def _imbalance(per_class: Counter[str], kind: TaskKind) -> Iterator[str]:
    if ranked := [(name, count) for name, count in per_class.most_common() if count]:
        (common, most), (rare, least) = ranked[0], ranked[-1]
        other = " or loader.balanced=true" * (kind == "classification")
        if most >= IMBALANCE * least:
            yield (
                f"The classes are imbalanced: {plain(common)} has {most:,} training images and "
                f"{plain(rare)} {least:,}. task.class_weights=balanced{other} evens that out."
            )


def _sizes(verdicts: PackedList[Verdict]) -> dict[str, dict[str, int]]:
    sizes = np.fromiter((verdict.size for verdict in verdicts if verdict.ok), (np.int32, 2))
    return {
        name: {"min": int(sides.min()), "median": int(np.median(sides)), "max": int(sides.max())}
        for name, sides in (("width", sizes[:, 1]), ("height", sizes[:, 0]))
    }


def _contact_sheet(
    cfg: Config, root: Path, files: PackedList[Labelled], verdicts: PackedList[Verdict]
) -> bytes:
    """Augmented training crops, spread evenly over the sorted files and so over the classes."""
    usable = np.flatnonzero(
        [v.ok and f.split == "train" for f, v in zip(files, verdicts, strict=True)]
    )
    augment, tiles = TrainTransform(cfg.augment, Framing.of(cfg.data, cfg.augment)), []
    with like_a_worker(), warnings.catch_warnings(action="ignore"):
        for n in usable[:: max(1, -(-len(usable) // SHEET_TILES))].tolist():
            picture = Picture(str(root / files[n].path), PixelRules.of(cfg.data))
            tiles.append((augment(picture, seed_position(cfg.seed, n)), short(files[n].label)))
            del picture  # or two large ones would be held at once
    return sheet(tiles)

"""Which training images are held out for validation: by a hash, or as one of several folds.

Identical files, and the images of one group, stay on one side.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, groupby, islice
from pathlib import Path

import numpy as np

from leanloop.config.schema import DataConfig, TaskKind
from leanloop.system.console import first_few, plain
from leanloop.system.errors import UserError
from leanloop.vision.images.found import FoundFiles
from leanloop.vision.images.labels import classes_in, target_of
from leanloop.vision.images.notes import Notes, Reading, Unclear, as_is
from leanloop.vision.images.twins import find_twins
from leanloop.vision.images.walk import nfc
from leanloop.vision.images.words import GROUP_WORDS, SPLITS

TRAIN, VAL, TEST, UNUSED, LEAKING = range(5)  # the last would give a held-out image away
_CODES = {"": TRAIN} | {name: code for code, name in enumerate(SPLITS)}
_GROUP_IN_PATH = re.compile(rf"(?i)(?<![a-z])({'|'.join(GROUP_WORDS[:-1])})[ _-]?(id[ _-]?)?\d+")


def assign_splits(
    base: Path, files: FoundFiles, given: set[str], data: DataConfig, kind: TaskKind, notes: Notes
) -> bytes:
    """For each file, its split's place in `SPLITS`, or else `UNUSED` or `LEAKING`."""
    by_hash = not data.folds and "val" not in given
    groups = files.column("groups")
    if data.group_column is None and not notes.grouped_by and (word := _group_in_paths(files)):
        groups, notes.grouped_by = map(_group_of, files.column("paths")), f"{word} in the paths"
    codes = np.fromiter(map(_CODES.__getitem__, files.column("splits")), np.uint8, len(files))
    # A hash decides, so adding files moves none between train and val.
    names = (group or path for group, path in zip(groups, files.column("paths"), strict=True))
    hashes = np.fromiter(_hashes(f"{data.split_seed}/", names), np.uint64, len(files))
    limit = np.uint64(data.val_fraction * 2**64 * by_hash)
    if data.folds and "val" in given:
        notes.warnings.append("data.folds divides the training images, so val's own are left out.")
        codes[codes == VAL] = UNUSED
    if "copies" not in data.as_is:
        is_linked = data.folds or notes.grouped_by  # then any two files may end up apart
        twins = find_twins(
            str(base), files, None if is_linked else (codes != TRAIN) | (hashes < limit)
        )
        _leave_out_leaks(files, codes, hashes, twins, data, notes)
        _join_twins(files, codes, hashes, twins, notes)
    pool = np.flatnonzero(codes == TRAIN)
    if data.folds:
        strata = _strata(lambda: compress(files.column("labels"), codes == TRAIN), kind, data.folds)
        codes[pool[_folds(hashes[pool], strata, data.folds) == data.fold]] = VAL
        by_group = f" by {notes.grouped_by}" if notes.grouped_by else ""
        fold = f"fold {data.fold} of {data.folds}"
        notes.split_from.append(f"val is {fold} stratified ones{by_group}")
    elif by_hash:
        if limit and notes.grouped_by and "held_out" not in data.as_is and pool.size:
            limit = max(limit, hashes[pool].min() + np.uint64(1))  # few groups could leave none
        codes[pool[hashes[pool] < limit]] = VAL
        if kind == "classification" and "held_out" not in data.as_is:
            _keep_every_class(files, codes, hashes)
        unit, share = notes.grouped_by or "path", 100 * data.val_fraction
        notes.split_from.append(f"a hash of each {unit} holds out {share:g}% as val")
    return codes.tobytes()


def _keep_every_class(files: FoundFiles, codes: np.ndarray, hashes: np.ndarray) -> None:
    """A class that the hash holds out altogether could never be learned, so it goes back."""
    trained = set(compress(files.column("labels"), codes == TRAIN))
    is_trained = np.fromiter(map(trained.__contains__, files.column("labels")), bool)
    codes[np.isin(hashes, hashes[~is_trained & (codes == VAL)]) & (codes == VAL)] = TRAIN


def _group_in_paths(files: FoundFiles) -> str:
    """The word in cat/video_7/1.jpg, if most files have one and each class has several."""
    sample = files.sample(200)
    found = [(m, file.label) for file in sample if (m := _GROUP_IN_PATH.search(file.path))]
    pairs = {(match[0], label) for match, label in found}
    if 2 * len(found) < len(sample) or len(pairs) <= len({file.label for file in sample}):
        return ""
    # A number that counts the files of each class, as in person_7.jpg, is no group.
    first = [(group, *file[1:3]) for file in islice(files, 512) if (group := _group_of(file[0]))]
    return found[0][0][1].lower() if len(set(first)) < len(first) else ""


def _group_of(path: str) -> str:
    return found[0] if (found := _GROUP_IN_PATH.search(path)) else ""


def _leave_out_leaks(
    files: FoundFiles,
    codes: np.ndarray,
    hashes: np.ndarray,
    twins: list[list[int]],
    data: DataConfig,
    notes: Notes,
) -> None:
    """Val and test stay as they came, so that scores on them can be compared with others'."""
    is_held_out, is_training = np.isin(codes, (VAL, TEST)), codes == TRAIN
    copies = np.zeros(len(codes), bool)
    for members in twins:
        copies[members] = is_held_out[members].any()
    reasons = {"are identical to one": copies}
    if notes.grouped_by:
        reasons[f"have the same {notes.grouped_by} as one"] = np.isin(hashes, hashes[is_held_out])
    for reason, is_shared in reasons.items():
        if not (count := np.count_nonzero(leaks := is_shared & (codes == TRAIN))):
            continue
        names = first_few([*islice(compress(files.column("paths"), leaks), 5)])
        what = f"{count:,} training images {reason} in val or test"
        if 2 * count > np.count_nonzero(is_training):
            raise Unclear(
                f"{what}, which is most of them: {names}. Scores on those would be too high.",
                Reading("To split the images afresh", {"data.split_column": False}),
                Reading("To keep this split all the same", as_is(data, "copies")),
            )
        codes[leaks] = LEAKING
        notes.warnings.append(f"{what}, and are left out: {names}{', ...' if count > 5 else '.'}")


def _join_twins(
    files: FoundFiles, codes: np.ndarray, hashes: np.ndarray, twins: list[list[int]], notes: Notes
) -> None:
    """Each twin, with the rest of its group, takes the hash of the first."""
    joined: dict[int, int] = {}

    def root(key: int) -> int:
        while key in joined:
            key = joined[key]
        return key

    example: list[int] = []
    for members in twins:
        roots = {root(hashes.item(n)): n for n in members if codes[n] == TRAIN}
        if len(roots) > 1:
            first, *rest = roots
            joined |= dict.fromkeys(rest, first)
            example = example or [*roots.values()][:2]
    if joined:
        places = np.flatnonzero(np.isin(hashes, np.fromiter(joined, np.uint64)))
        hashes[places] = np.array([root(key) for key in hashes[places].tolist()], np.uint64)
        a, b = (plain(next(islice(files, n, None))[0]) for n in example)
        notes.warnings.append(
            f"Identical files, such as {a} and {b}, stay on one side of the split."
        )


def portable(text: str) -> bytes:
    return nfc(text).encode(errors="surrogateescape")


def _hashes(prefix: str, names: Iterable[str]) -> Iterator[int]:
    start = hashlib.blake2b(portable(prefix), digest_size=8)
    for name in names:
        one = start.copy()
        one.update(name.encode() if name.isascii() else portable(name))
        yield int.from_bytes(one.digest())


def _strata(labels: Callable[[], Iterator[str]], kind: TaskKind, folds: int) -> np.ndarray:
    """What each fold gets its share of: a class, the rarest of several, or a range of numbers."""
    if kind == "regression":
        values = np.fromiter((np.ravel(target_of(kind, each, {}))[0] for each in labels()), float)
        ranks = np.searchsorted(np.sort(values), values)
        return ranks * max(1, min(20, len(values) // (2 * folds))) // max(1, len(values))
    counts = Counter(name for label in labels() for name in classes_in(kind, label))
    rarity = {name: n for n, name in enumerate(sorted(counts, key=lambda k: (counts[k], k)))}
    each = (map(rarity.__getitem__, classes_in(kind, label)) for label in labels())
    return np.fromiter((min(ranks, default=len(rarity)) for ranks in each), np.int32)


def _folds(keys: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """Each group, the largest first, goes to the fold that has the least of its strata."""
    order = _largest_groups_first(keys, count)
    folds, totals = np.zeros(len(keys), np.int32), np.bincount(strata).tolist()
    filled: list[dict[int, int]] = [defaultdict(int) for _ in range(count)]
    lengths = [0] * count
    for _, group in groupby(map(int, order), keys.item):
        members = list(group)
        own = Counter(map(strata.item, members))
        loads = [sum(n * has[s] / totals[s] ** 2 for s, n in own.items()) for has in filled]
        fold = min(zip(loads, lengths, range(count), strict=True))[2]
        for stratum, n in own.items():
            filled[fold][stratum] += n
        lengths[fold] += len(members)
        folds[members] = fold
    return folds


def _largest_groups_first(keys: np.ndarray, least: int) -> np.ndarray:
    """`np.unique` would take 60 bytes a file for this."""
    order = np.argsort(keys, kind="stable")
    ends = np.flatnonzero(np.diff(keys[order])).astype(np.int32) + 1
    sizes = np.diff(ends, prepend=np.int32(0), append=np.int32(len(keys)))
    if (found := np.count_nonzero(sizes)) < least:
        raise UserError(f"{found} images or groups cannot fill data.folds={least}. Lower it.")
    return order[np.argsort(np.repeat(-sizes, sizes), kind="stable")]

"""Which training images are held out for validation: by a hash, or as one of several folds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, groupby

import numpy as np

from leanloop.config import DataConfig, TaskKind
from leanloop.console import first_few
from leanloop.errors import UserError
from leanloop.images.found import FoundFiles
from leanloop.images.labels import classes_in, target_of
from leanloop.images.notes import Notes
from leanloop.images.walk import nfc

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST, UNUSED = range(4)
_CODES = {"": TRAIN} | {name: code for code, name in enumerate(SPLITS)}


def assign_splits(
    files: FoundFiles, given: set[str], data: DataConfig, kind: TaskKind, notes: Notes
) -> bytes:
    """For each file, its split's place in `SPLITS`, or `UNUSED`."""
    splits, keys = bytearray(), bytearray()
    for batch in files.batches:
        splits.extend(map(_CODES.__getitem__, batch.splits))
        # A hash decides, so adding files moves none between train and val.
        names = [group or path for group, path in zip(batch.groups, batch.paths, strict=True)]
        keys += _hashes(f"{data.split_seed}/", names)
    codes, hashes = np.frombuffer(splits, np.uint8), np.frombuffer(keys, ">u8")
    unit = repr(data.group_column) if data.group_column else "path"
    if data.folds and "val" in given:
        notes.warnings.append("data.folds divides the training images, so val's own are left out.")
        codes[codes == VAL] = UNUSED
    if data.group_column:
        _warn_of_shared_groups(files, codes, hashes, notes)
    pool = np.flatnonzero(codes == TRAIN)
    if data.folds:
        strata = _strata(lambda: (f[1] for f in compress(files, codes == TRAIN)), kind, data.folds)
        codes[pool[_folds(hashes[pool], strata, data.folds) == data.fold]] = VAL
        by_group = f" by {unit}" if data.group_column else ""
        notes.split_from.append(
            f"val is fold {data.fold} of {data.folds} stratified ones{by_group}"
        )
    elif "val" not in given:
        codes[pool[hashes[pool] < np.uint64(data.val_fraction * 2**64)]] = VAL
        notes.split_from.append(
            f"a hash of each {unit} holds out {100 * data.val_fraction:g}% as val"
        )
    return bytes(splits)


def portable(text: str) -> bytes:
    return nfc(text).encode(errors="surrogateescape")


def _hashes(prefix: str, names: Iterable[str]) -> bytes:
    start, digests = hashlib.blake2b(portable(prefix), digest_size=8), []
    for name in names:
        one = start.copy()
        one.update(name.encode() if name.isascii() else portable(name))
        digests.append(one.digest())
    return b"".join(digests)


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


def _warn_of_shared_groups(
    files: FoundFiles, codes: np.ndarray, hashes: np.ndarray, notes: Notes
) -> None:
    is_shared = np.isin(hashes, hashes[codes == TRAIN]) & np.isin(codes, (VAL, TEST))
    if groups := {file[3] or file[0] for file in compress(files, is_shared)}:
        notes.warnings.append(
            f"The data's own split has these groups in train and also in val or test, and is kept "
            f"as it is: {first_few(sorted(groups))}."
        )

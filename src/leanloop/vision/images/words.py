"""What the names of folders, files and columns stand for."""

import re
from collections.abc import Collection
from functools import lru_cache

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_HELD_OUT = re.compile(r"(?i)h[oe]ld[ _-]?out|unseen|test(list|ids|files|images|split)")
_FILLERS = {
    *("is", "in", "for", "use", "used", "flag", "set", "split", "data", "dataset", "official"),
    *("list", "id", "ids", "idx", "indices", "file", "files", "image", "images", "img", "imgs"),
}
# Earlier ones hold later ones, as a patient has several studies.
GROUP_WORDS = (
    *("patient", "participant", "video", "clip", "subject", "person", "case", "specimen"),
    *("subj", "slide", "scene", "lesion", "study", "series", "session", "group"),
)
_BATCH = re.compile(
    r"(?i)\d{4}[-_.]\d\d|(?<![a-z])(part|batch|shard|chunk|vol(ume)?|set|dis[ck]|folder|archive"
    rf"|upload|export|site|cam(era)?|day|run|images?|imgs?|photos|scans|{'|'.join(GROUP_WORDS[:-1])})"
    r"([ _-]*\d|[ _-][a-z]$)|^(part|batch|shard|site)[ _-]"
)


def words_in(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(1024)
def split_named(name: str) -> str | None:
    """The split that a name such as "Val", "seg_train" or "test set" stands for."""
    splits = {_SPLIT_WORDS[word] for word in words_in(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def any_split_named(name: str) -> str | None:
    """Also for a name such as "holdout", which does not say whether it is val or test."""
    return split_named(name) or ("test" if _HELD_OUT.search(name) else None)


def only_split_named(name: str) -> str | None:
    """For a name that says nothing else: "is_holdout", but neither "pcr_test" nor "test tube"."""
    words = [word for word in words_in(_HELD_OUT.sub(" test ", name)) if word not in _FILLERS]
    return _SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def split_in_path(path: str) -> tuple[str, str]:
    """The first folder that is named for a split, and that split."""
    return _split_in_folders(path.rpartition("/")[0])


@lru_cache(1024)
def _split_in_folders(folders: str) -> tuple[str, str]:
    folder = next(filter(split_named, folders.split("/")), "")
    return folder, (folder and split_named(folder)) or ""


def are_batches(folders: Collection[str]) -> bool:
    """Whether names such as part_1 or 2024-06 say how the files arrived, and not what they show."""
    return bool(folders) and all(map(_BATCH.search, folders))

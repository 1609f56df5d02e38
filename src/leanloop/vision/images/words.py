"""What the names of folders, files and columns stand for."""

import re
from collections.abc import Collection
from functools import lru_cache

SPLITS = ("train", "val", "test")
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
_NAMING = ("id", "uid", "no", "nr", "num", "number", "name", "code", "idx", "index")
_GROUP = re.compile(
    rf"(?:source|src|original)?({'|'.join(GROUP_WORDS)})(?:en)?"
    rf"(?:{'|'.join(_NAMING)}|identifier|uuid|instance|file|path)*"
)
# A column with one of these headings is taken as the labels. Earlier ones win.
LABEL_WORDS = (
    *("label", "labels", "labelname", "classname", "class", "category", "species", "breed"),
    *("diagnosis", "target", "classid", "labelid", "categoryid", "y"),
)
# A column whose heading ends in one of these is asked about as well.
_LIKE_LABELS = {
    *{*LABEL_WORDS} - {"y"},
    *(
        "subclass",
        "superclass",
        "dx",
        "finding",
        "findings",
        "choice",
        "gt",
        "truth",
        "groundtruth",
    ),
}
_VERSIONS = ("v", "old", "new", "final", "corrected", "fixed", "clean", "orig", "original")
_BATCH = re.compile(
    r"(?i)\d{4}[-_.]\d\d|(?<![a-z])(part|batch|shard|chunk|vol(ume)?|set|dis[ck]|folder|archive"
    rf"|upload|export|site|cam(era)?|day|run|images?|imgs?|photos|scans|{'|'.join(GROUP_WORDS[:-1])})"
    r"([ _-]*\d|[ _-][a-z]$)|^(part|batch|shard|site)[ _-]"
)


def words_in(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def bare(heading: str) -> str:
    """Without case or punctuation."""
    return re.sub(r"[\W_]", "", heading.lower())


def is_label_heading(heading: str) -> bool:
    """True for "fine_label" and "class id", but not for "label_date" or "predicted_class"."""
    words = [each for each in words_in(heading) if each not in _NAMING + _VERSIONS]
    is_output = any(each.startswith("pred") for each in words)
    return bool(words) and words[-1] in _LIKE_LABELS and not is_output


def group_word(heading: str) -> str | None:
    found = _GROUP.fullmatch(bare(heading))
    return found and found[1]


@lru_cache(1024)
def split_named(name: str) -> str:
    """The split that a name such as "Val", "seg_train" or "test set" stands for."""
    splits = {_SPLIT_WORDS[word] for word in words_in(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else ""


def any_split_named(name: str) -> str:
    """Also for a name such as "holdout", which does not say whether it is val or test."""
    return split_named(name) or ("test" if _HELD_OUT.search(name) else "")


def only_split_named(name: str) -> str:
    """For a name that says nothing else: "is_holdout", but neither "pcr_test" nor "test tube"."""
    words = [word for word in words_in(_HELD_OUT.sub(" test ", name)) if word not in _FILLERS]
    return _SPLIT_WORDS.get(words[0], "") if len(words) == 1 else ""


def split_folder(path: str) -> str:
    """The first folder in a file's path that is named for a split."""
    return next(filter(split_named, path.split("/")[:-1]), "")


def are_batches(folders: Collection[str]) -> bool:
    """Whether names such as part_1 or 2024-06 say how the files arrived, and not what they show."""
    return bool(folders) and all(map(_BATCH.search, folders))

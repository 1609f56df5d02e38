"""What the names of files and folders may say: that they are masks, or the labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from leanloop.config.schema import DataConfig
from leanloop.system.console import first_few, plain
from leanloop.vision.images.found import FoundFiles
from leanloop.vision.images.labels import Labelled
from leanloop.vision.images.notes import Notes, Reading, Unclear, as_is, excluding
from leanloop.vision.images.walk import Folder, nfc
from leanloop.vision.images.words import are_batches, only_split_named

SAMPLED = 500  # paths
_MASK = re.compile(
    r"(?i)(?:^|[/_ .-]|(?<=\d))(masks?|segs?|segment(?:ed|ations?)|gt|ground_?truth|labels?|lbl|trimaps?"
    r"|anno(?:tations?)?|depth|matte)(?=[/_ .-]|\d)"
)
_FOLDER_OF_MASKS = re.compile(r"(?i)masks|segmentations|gt|ground.?truth|trimaps|annotations")
_IN_NAMES = (  # before a number, after a number, and a number that comes first
    r"(?:^|/)([^\W\d][^/]*?)[._ (-]*\d+\)?\.\w+$",
    r"(?:^|/)([^\W\d_]+)[._ -][^/]*\.\w+$",
    r"\d[._ -]+([^\W\d][^/\d]*)\.\w+$",
    r"(?:^|/)(\d+)[_ -][^/]*$",
)


def ask_about_subfolders(sample: Sequence[Labelled], data: DataConfig) -> None:
    """For labels that come from the upper of two levels of folders."""
    pairs = set()
    for file in sample:
        folders = nfc(file.path).split("/")[:-1]
        if "subfolders" in data.as_is or file.label not in folders[:-1]:
            return
        pairs.add((file.label, folders[-1]))
    upper, lower = ({pair[level] for pair in pairs} for level in (0, 1))
    # Numbered folders, splits, and one such as "oak/oak leaves" are no classes of their own.
    are_names = not any(
        re.search(r"\d", b) or only_split_named(b) or a in b.split() for a, b in pairs
    )
    are_more_telling = not are_batches(lower) and (len(lower) > len(upper) or are_batches(upper))
    if pairs and are_names and are_more_telling:
        raise Unclear(
            f"There are two levels of folders: {first_few(sorted(map('/'.join, pairs)))}.",
            Reading("If the lower ones are the classes", {"data.label_pattern": "([^/]+)/[^/]+$"}),
            Reading("If the upper ones are", as_is(data, "subfolders")),
        )


def ask_about_masks(sample: Sequence[Labelled], files: FoundFiles, data: DataConfig) -> None:
    """A word in a name is not enough, since people photograph face masks and wine labels.

    Each such file must also have a partner that is named like it.
    """
    if "masks" in data.as_is:
        return
    marked, suffixes = defaultdict[str, list[Labelled]](list), defaultdict(list)
    for file in sample:
        suffixes[file.path.rpartition(".")[2]].append(file)
        if found := _MASK.search(file.path):
            marked[found[0].lstrip("/") + "/" * (file.path[found.end()] == "/")].append(file)
    for mark, suspects in marked.items():
        word, is_folder = mark.strip("/_ .-"), mark.endswith("/") and mark[0].isalpha()
        is_class = suspects[0].label == word and bool(_FOLDER_OF_MASKS.fullmatch(word))
        if is_class or word not in suspects[0].label:
            pattern = word if is_folder else f"*{mark.rstrip('/')}*"
            _ask_if_paired(suspects, pattern, files, data, mark, _name if is_class else _scene)
    if len(suffixes) > 1:
        # A mask is seldom a JPEG.
        suffix = max(suffixes, key=lambda each: (each.lower()[:2] != "jp", len(suffixes[each])))
        _ask_if_paired(suffixes[suffix], f"*.{suffix}", files, data, f".{suffix}", _bare_path)


def _ask_if_paired(
    suspects: list[Labelled],
    pattern: str,
    files: FoundFiles,
    data: DataConfig,
    mark: str,
    key: Callable[[str, str], object],
) -> None:
    wanted = {(split, key(path, label)): path for path, label, split, _ in suspects}
    unmarked = (file for file in files if mark not in file[0])
    others = (((split, key(path, label)), path) for path, label, split, *_ in unmarked)
    pairs = {wanted[found]: path for found, path in others if found in wanted}
    if len(pairs) > max(1, 0.75 * len(wanted)):
        mask, image = map(plain, min(pairs.items()))
        raise Unclear(
            f"{mask} would be trained on, but seems to belong to {image}.",
            Reading("If such files are masks or second versions", excluding(data, pattern)),
            Reading("If they are images of their own", as_is(data, "masks")),
        )


def _bare_path(path: str, label: str) -> str:
    """The same for 7.jpg and 7_lesion.png."""
    return re.sub(r"(?<=\d)[^\d/]+$", "", path.rpartition(".")[0])


def _name(path: str, label: str) -> tuple[str, ...]:
    """The same for scan_7.jpg and mask_7.png, or for ann.jpg and ann_mask.png."""
    stem = path.rpartition("/")[2].rpartition(".")[0]
    return tuple(re.findall(r"\d+", stem) or re.findall(r"[^\W_]+", _MASK.sub("", f"{stem}.")))


def _scene(path: str, label: str) -> tuple[str, ...]:
    return label, *_name(path, label)


def suggest_labels_in_names(root: Folder, notes: Notes) -> None:
    paths = list(islice(root.images(), 100 * SAMPLED))
    paths = paths[:: max(1, len(paths) // SAMPLED)]
    for pattern in _IN_NAMES:
        found = [(match[1], path) for path in paths if (match := re.search(pattern, path))]
        labels = Counter(label for label, _ in found)
        if len(found) >= len(paths) / 3 and 1 < len(labels) <= len(found) / 2:
            example = f"{found[0][0]!r} in {plain(found[0][1])}"
            condition = f"If the names hold the labels, such as {example}"
            notes.suggest(condition, {"data.label_pattern": pattern})
            return

"""Working out what a folder's subfolders mean. Whatever is unclear is refused or said."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import truediv
from pathlib import Path

from leanloop.config.schema import DataConfig
from leanloop.system.console import first_few
from leanloop.system.errors import UserError
from leanloop.vision.images.labels import File, Labelled
from leanloop.vision.images.walk import Folder, nfc
from leanloop.vision.images.words import SPLITS, any_split_named, split_named

_PICTURES = {"images", "image", "imgs", "img", "jpegimages"}
_MASKS = {"masks", "mask", "labels", "label", "annotations", "gt", "segmentationclass"}


@dataclass
class Layout:
    levels: list[Folder]  # the root, and each wrapper inside it
    class_folders: list[Labelled] = field(default_factory=list)
    unsorted: dict[str, str] = field(default_factory=dict)  # by split: why it has no class folders
    problem: UserError | None = None  # why the folders cannot be the labels
    masks: str = ""  # the name of a folder of them
    warnings: list[str] = field(default_factory=list)

    @property
    def base(self) -> Path:
        return self.levels[-1].path

    @property
    def classes(self) -> set[str]:
        return set() if self.problem else {folder.label for folder in self.class_folders}

    def files(self, warnings: list[str]) -> Iterator[File]:
        passed_over: list[str] = []
        listed = {folder.path for folder in self.class_folders}
        for folder, label, split, _ in self.class_folders:
            others: list[str] = []
            level = reduce(truediv, folder.split("/"), self.levels[-1])
            paths = level.images(others)
            if not split and (inner := [n for n in level.folders if f"{folder}/{n}" in listed]):
                paths = (path for path in paths if path.partition("/")[0] not in inner)
            for path in paths:
                yield f"{folder}/{path}", label, split, ""
            passed_over += [f"{folder}/{name}" for name in others]
        if passed_over:
            names = first_few(passed_over[:3])
            warnings.append(f"Files in no supported format are left out, such as {names}.")


def find_layout(root: Folder, data: DataConfig) -> Layout:
    layout = Layout([root])
    try:
        while _is_wrapper(level := layout.levels[-1]) and not _has_train_split(level):
            _warn_of_leftovers(layout, level, root.path)
            layout.levels.append(level / level.folders[0])
        if _has_train_split(level):
            _add_splits(layout, level)
        elif level.folders:
            _add_classes(layout, level, "")
            _check_not_splits(level)
            _add_inner_splits(layout, level, data)
        elif level.loose:
            fix = "Put each class in a folder of its own, or name a label table with data.labels."
            raise UserError(f"{level.path} has images but no class folders. {fix}")
        else:
            fix = "Point data.root at a folder of class folders."
            raise UserError(f"{root.path} holds no images. {fix}")
    except UserError as problem:  # a table may still give the labels
        layout.problem = problem
    return layout


def tables_by_name(folder: Folder) -> list[str]:
    """The files that are label tables by their names alone."""
    names = folder.contents.others
    tables = [name for name in names if name.lower().endswith((".csv", ".tsv"))]
    return tables or [name for name in names if re.fullmatch(r"(?i).*label.*\.txt", name)]


def is_flat_with_table(level: Folder) -> bool:
    """Whether it has a table, and its folders cannot be the classes."""
    tables, folders = tables_by_name(level), level.folders
    could_be_classes = len(folders) > 1 and not all(map(split_named, folders))
    if not tables or could_be_classes or not (level.loose or folders):
        return False
    if set(map(str.lower, folders)) <= _PICTURES and "label" in tables[0].lower():
        return True
    return not any(len((level / name).folders) > 1 for name in folders)


def _is_wrapper(level: Folder) -> bool:
    inner = level / level.folders[0] if len(level.folders) == 1 else None
    return bool(inner and (inner.folders or tables_by_name(inner)))


def _has_train_split(level: Folder) -> bool:
    """Unlike a class called "train", a split holds folders and stands alone or with splits."""
    splits = {name: split_named(name) for name in level.folders}
    if len(splits) > 1 and not {"val", "test"} & set(splits.values()):
        return False
    return any(split == "train" and (level / name).folders for name, split in splits.items())


def _add_splits(layout: Layout, level: Folder) -> None:
    folders: dict[str, str] = {}
    for name in level.folders:
        if not (split := split_named(name)):
            layout.warnings.append(f"{name}/ is not a train, val or test folder and is left out.")
        elif folders.setdefault(split, name) != name:
            raise UserError(f"Both {folders[split]}/ and {name}/ look like {split}. Keep one.")
    _warn_of_leftovers(layout, level, layout.base)
    classes: set[str] = set()
    for split in sorted(folders, key=SPLITS.index):
        inner = level / folders[split]
        while _is_wrapper(inner) and nfc(inner.folders[0]) not in classes:
            inner /= inner.folders[0]
        names = set(map(nfc, inner.folders))
        if split == "train":
            classes = names
        elif len(names) < 2 and not names & classes:
            problem = f"{folders[split]}/ has no class folders"
            problem += f", only {first_few([*names])}/" if names else ""
            layout.unsorted[split] = problem + (
                f". Sort it as {folders['train']}/ is, or use data.labels."
                if split == "val"
                else ", so it is not scored. leanloop predict can label it."
            )
            continue
        _add_classes(layout, inner, split)


def _add_classes(layout: Layout, level: Folder, split: str) -> None:
    _refuse_masks(layout, level)
    _warn_of_leftovers(layout, level, layout.base)
    for name in level.folders:
        _refuse_masks(layout, level / name)
        path = (level.path / name).relative_to(layout.base).as_posix()
        layout.class_folders.append(Labelled(path, nfc(name), split))


def _add_inner_splits(layout: Layout, level: Folder, data: DataConfig) -> None:
    """Splits below the classes, as in cat/test, or beside them, as in test/cat."""
    inside = {name: (level / name).folders for name in level.folders}
    is_clean = all(
        not (level / name).loose and all(map(split_named, folders))
        for name, folders in inside.items()
    )
    if not is_clean and "inner_splits" in data.as_is:
        return
    named = split_named if is_clean else any_split_named
    divided = sum(any(named(each) in ("val", "test") for each in inside[name]) for name in inside)
    are_inside = is_clean or 2 * divided >= len(inside)
    layout.class_folders, strays = [], list[str]()
    for name, folders in inside.items():
        splits = {each: its for each in folders if (its := named(each))}
        split, holds_classes = any_split_named(name), folders and {*folders} < inside.keys()
        if split in ("val", "test") and holds_classes:
            layout.class_folders += [Labelled(f"{name}/{f}", nfc(f), split) for f in folders]
            continue
        if are_inside:
            layout.class_folders += [Labelled(f"{name}/{f}", nfc(name), splits[f]) for f in splits]
            if "train" in splits.values() or is_clean:
                rest = [*(level / name).loose, *(each for each in folders if each not in splits)]
                strays += [f"{name}/{each}" for each in rest]
                continue
        layout.class_folders.append(Labelled(name, nfc(name), ""))
    if are_inside:
        layout.warnings.append("The train, val and test folders inside each class are the splits.")
    if strays:
        layout.warnings.append(f"These are in no split and are left out: {first_few(strays)}.")


def _check_not_splits(level: Folder) -> None:
    named = [name for name in level.folders if split_named(name)]
    if len(named) == len(level.folders) and len(set(map(split_named, named))) > 1:
        raise UserError(
            f"{first_few(named)} look like splits, but there is no train folder of class folders. "
            "Add one, use data.labels, or point data.root at one of them."
        )


def _refuse_masks(layout: Layout, level: Folder) -> None:
    pictures = [name for name in level.folders if name.lower() in _PICTURES]
    masks = [name for name in level.folders if name.lower() in _MASKS]
    if pictures and masks:
        layout.masks = masks[0]
        raise UserError(
            f"{level.path} holds {pictures[0]}/ beside {masks[0]}/, which looks like segmentation "
            "data. Leave the masks out, or write a source for them (docs/forking.md)."
        )


def _warn_of_leftovers(layout: Layout, level: Folder, base: Path) -> None:
    def shown(names: list[str]) -> str:
        return first_few([(level.path / name).relative_to(base).as_posix() for name in names])

    if level.empty:
        layout.warnings.append(f"Folders without images are left out: {shown(level.empty)}.")
    if loose := shown(level.loose[:3]):
        layout.warnings.append(f"Images outside any class folder are left out, such as {loose}.")

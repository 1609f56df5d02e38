"""Working out what a folder's subfolders mean. Whatever is unclear is refused or said."""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from leanloop.console import first_few
from leanloop.errors import UserError
from leanloop.images.walk import contents, has_images, images_under, nfc

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_PICTURES = {"images", "image", "imgs", "img", "jpegimages"}
_MASKS = {"masks", "mask", "labels", "label", "annotations", "gt", "segmentationclass"}
_TABLE_SUFFIXES = (".csv", ".tsv")


class Labelled(NamedTuple):
    path: str  # below the layout's base, with forward slashes
    label: str
    split: str  # "" where the folder does not say


@dataclass
class Layout:
    base: Path  # the root, or the folder inside its wrappers
    table: Path | None = None
    class_folders: list[Labelled] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def files(self) -> Iterator[Labelled]:
        passed_over: list[str] = []
        for folder, label, split in self.class_folders:
            others: list[str] = []
            for path in images_under(self.base / folder, others):
                yield Labelled(f"{folder}/{path}", label, split)
            passed_over += [f"{folder}/{name}" for name in others]
        if passed_over:
            self.warnings.append(
                f"Files in no supported format are left out, such as {first_few(passed_over[:3])}."
            )


def split_named(name: str) -> str | None:
    """The split that a name such as "Val", "seg_train" or "test set" stands for."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def find_layout(root: Path, table: Path | None = None) -> Layout:
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder. Unpack it if it is an archive.")
    layout = Layout(root, table)
    if table:
        return layout
    level = _look(root)
    while not level.is_flat_with_table and level.is_wrapper and not level.train_split:
        _warn_of_leftovers(layout, level)
        _warn_of_tables(layout, level)
        level = _look(level.path / level.folders[0])
    if level.path != root:
        layout.base = level.path
        layout.warnings.append(f"The data is read from inside {level.path.relative_to(root)}/.")

    if level.is_flat_with_table:
        if len(level.tables) > 1:
            raise UserError(f"Choose among the tables {first_few(level.tables)} with data.labels.")
        layout.table = level.path / level.tables[0]
    elif level.train_split:
        _add_splits(layout, level)
    elif level.folders:
        _add_classes(layout, level, "")
        if named := [name for name in level.folders if split_named(name)]:
            _check_not_splits(layout, level, named)
    elif level.loose:
        raise UserError(
            f"{level.path} has images but no class folders. Put each class in a folder of its own, "
            "or name a label table with data.labels."
        )
    else:
        raise UserError(f"{root} holds no images. Point data.root at a folder of class folders.")
    if not layout.table:
        _warn_of_tables(layout, level)
    return layout


def check_known(labels: Collection[str], classes: Collection[str], where: str, than: str) -> None:
    if unknown := sorted(set(labels) - set(classes)):
        by_case = {name.lower(): name for name in classes}
        close = difflib.get_close_matches(unknown[0].lower(), by_case, 1, 0.8)
        fix = f"Did you mean {by_case[close[0]]}?" if close else "Rename or remove them."
        raise UserError(f"{where} has classes that {than} lacks: {first_few(unknown)}. {fix}")


@dataclass
class _Level:
    """One folder's children."""

    path: Path
    folders: list[str]  # those with an image somewhere below
    empty: list[str]
    loose: list[str]  # the first few images directly in it
    tables: list[str]

    def nested(self, name: str) -> list[str]:
        folder = self.path / name
        return [inner for inner in contents(folder).folders if has_images(folder / inner)]

    @property
    def is_wrapper(self) -> bool:
        if len(self.folders) != 1:
            return False
        inner = _look(self.path / self.folders[0])
        return bool(inner.folders or inner.tables)

    @property
    def train_split(self) -> str | None:
        """Unlike a class called "train", a split holds folders and stands alone or with splits."""
        splits = {name: split_named(name) for name in self.folders}
        if len(splits) > 1 and not {"val", "test"} & set(splits.values()):
            return None
        trains = (name for name, split in splits.items() if split == "train")
        return next((name for name in trains if self.nested(name)), None)

    @property
    def is_flat_with_table(self) -> bool:
        """A table counts only where the folders cannot be the classes."""
        could_be_classes = len(self.folders) > 1 and not all(map(split_named, self.folders))
        if not self.tables or could_be_classes or not (self.loose or self.folders):
            return False
        if set(map(str.lower, self.folders)) <= _PICTURES and "label" in self.tables[0].lower():
            return True
        return not any(len(self.nested(name)) > 1 for name in self.folders)


def _look(path: Path) -> _Level:
    found = contents(path)
    filled = {name: has_images(path / name) for name in found.folders}
    tables = [name for name in found.others if name.lower().endswith(_TABLE_SUFFIXES)]
    tables = tables or [n for n in found.others if re.fullmatch(r"(?i).*label.*\.txt", n)]
    folders, empty = ([n for n, full in filled.items() if full == want] for want in (True, False))
    return _Level(path, folders, empty, found.images[:6], tables)


def _add_splits(layout: Layout, level: _Level) -> None:
    folders: dict[str, str] = {}
    for name in level.folders:
        if not (split := split_named(name)):
            layout.warnings.append(f"{name}/ is not a train, val or test folder and is left out.")
        elif folders.setdefault(split, name) != name:
            raise UserError(f"Both {folders[split]}/ and {name}/ look like {split}. Keep one.")
    _warn_of_leftovers(layout, level)
    classes: set[str] = set()
    for split in sorted(folders, key=("train", "val", "test").index):
        inner = _look(level.path / folders[split])
        while inner.is_wrapper and nfc(inner.folders[0]) not in classes:
            inner = _look(inner.path / inner.folders[0])
        names = set(map(nfc, inner.folders))
        if split == "train":
            classes = names
        elif len(names) < 2 and not names & classes:
            problem = f"{folders[split]}/ has no class folders"
            problem += f", only {first_few([*names])}/" if names else ""
            if split == "val":
                raise UserError(
                    f"{problem}. Sort it as {folders['train']}/ is, or use data.labels."
                )
            layout.warnings.append(
                f"{problem}, so it is not scored. leanloop predict can label it."
            )
            continue
        _add_classes(layout, inner, split)


def _add_classes(layout: Layout, level: _Level, split: str) -> None:
    _refuse_masks(level)
    _warn_of_leftovers(layout, level)
    deeper, inner_splits = [], []
    for name in level.folders:
        inner = _look(level.path / name)
        _refuse_masks(inner)
        if not inner.loose:
            deeper += [f"{name}/{folder}" for folder in inner.folders[:3]]
        splits = {folder: split_named(folder) or "" for folder in inner.folders}
        if not split and not inner.loose and all(splits.values()):
            inner_splits.append([Labelled(f"{name}/{f}", nfc(name), s) for f, s in splits.items()])

    if len(inner_splits) == len(level.folders) > 0:
        layout.class_folders += [folder for folders in inner_splits for folder in folders]
        layout.warnings.append("The train, val and test folders inside each class are the splits.")
        return
    for name in level.folders:
        path = (level.path / name).relative_to(layout.base).as_posix()
        layout.class_folders.append(Labelled(path, nfc(name), split))
    if deeper and split in ("", "train"):
        layout.warnings.append(
            f"{first_few(deeper)} take the label of the upper folder. If the lower ones are the "
            "classes, move them up or use data.labels."
        )


def _check_not_splits(layout: Layout, level: _Level, named: list[str]) -> None:
    if len(named) == len(level.folders) and len(set(map(split_named, named))) > 1:
        raise UserError(
            f"{first_few(named)} look like splits, but there is no train folder of class folders. "
            "Add one, use data.labels, or point data.root at one of them."
        )
    if len(named) > 1 or level.nested(named[0]):
        layout.warnings.append(
            f"{first_few(named)}: read as a class, not as a split. Rename it if not."
        )


def _refuse_masks(level: _Level) -> None:
    pictures = [name for name in level.folders if name.lower() in _PICTURES]
    masks = [name for name in level.folders if name.lower() in _MASKS]
    if pictures and masks:
        raise UserError(
            f"{level.path} holds {pictures[0]}/ beside {masks[0]}/, which looks like segmentation "
            "data. Move the masks away, or write a source for them (docs/forking.md)."
        )


def _warn_of_tables(layout: Layout, level: _Level) -> None:
    if level.tables:
        layout.warnings.append(f"Unused unless data.labels names it: {first_few(level.tables)}.")


def _warn_of_leftovers(layout: Layout, level: _Level) -> None:
    def shown(names: list[str]) -> str:
        return first_few(
            [(level.path / name).relative_to(layout.base).as_posix() for name in names]
        )

    if level.empty:
        layout.warnings.append(f"Folders without images are left out: {shown(level.empty)}.")
    if level.loose:
        layout.warnings.append(
            f"Images outside any class folder are left out, such as {shown(level.loose[:3])}."
        )

"""Tables beside class folders: whether they agree with them, add to them or overrule them."""

from collections.abc import Iterator

from leanloop.vision.images.labels import Labelled
from leanloop.vision.images.layout import Layout
from leanloop.vision.images.notes import Tally
from leanloop.vision.images.tables.join import Entry, Joined
from leanloop.vision.images.words import split_folder, split_named

UNLABELLED = "images have no label and are left out"
UNLISTED = "images are in no split's table and are left out"


class Survey:
    def __init__(self, layout: Layout, joined: Joined) -> None:
        inside = layout.base.relative_to(joined.tables[0].files.base)
        prefix = "".join(f"{part}/" for part in inside.parts)
        self._folders = {prefix + each.path: each for each in layout.class_folders}
        self._layout, self.joined = layout, joined
        numbers = {str(int(name)): name for name in layout.classes if name.isdecimal()}
        self._unpadded = numbers | {name: name for name in layout.classes}  # 7 stands for 007
        self._pairs: set[tuple[str, str | None]] = set()  # a folder's label, and a table's
        self._splits: set[str | None] = set()  # that the tables give; None for an unlisted image
        self._unsorted: dict[str, set[str]] = {}  # the labels of images outside class folders
        for path, entry in joined:
            if folder := self._folder_of(path):
                self._pairs.add((folder.label, entry.label if entry else None))
                self._splits.add(entry.split if entry else None)
            elif split := self._unsorted_split(path, entry):
                self._unsorted.setdefault(split, set()).add(str(entry and entry.label))
        known = {(folder, label) for folder, label in self._pairs if label is not None}
        self._sizes = len(known), len(dict(known)), len({label for _, label in known})
        # From the tables' names for the classes to the folders', if they are the same classes.
        self.renaming = {b: a for a, b in known} if len(set(self._sizes)) == 1 else {}
        self.labels_all = len(known) == len(self._pairs)

    def cuts_across(self) -> bool:
        """Whether all images have a label, and neither folders nor labels subdivide the other."""
        pairs, folders, labels = self._sizes
        return self.labels_all and pairs > max(folders, labels)

    def disagrees(self) -> bool:
        """Whether the labels divide the images otherwise, or move a few to another class."""
        classes = self._layout.classes
        moves = any(label in classes and label != folder for folder, label in self._pairs)
        is_recount = self.labels_all and all(map(str.isdecimal, classes))  # as from 0, not from 1
        return (self._sizes[2] > 1 and not self.renaming) or (moves and not is_recount)

    def adds_a_split(self) -> bool:
        is_split = any(folder.split for folder in self._folders.values())
        agrees = self.renaming or not self._sizes[0]  # or the table may be for other classes
        return bool(agrees) and not is_split and None not in self._splits and len(self._splits) > 1

    def added_splits(self) -> set[str]:
        """Those without class folders that the tables label. A test table may hold dummies."""
        classes = self._layout.classes
        return {
            split
            for split, labels in self._unsorted.items()
            if split == "val" or (len(labels) > 1 and {*map(self._as_folder, labels)} <= classes)
        }

    def samples(self, takes_split: bool, warnings: list[str]) -> Iterator[Labelled]:
        added, problems = self.added_splits(), Tally()
        for path, listed in self.joined:
            entry = listed or Entry()
            if folder := self._folder_of(path):
                if takes_split and entry.problem:
                    problems.add(entry.problem, path)
                elif takes_split and self.joined.lists_training and not entry.split:
                    problems.add(UNLISTED, path)
                else:
                    split = (takes_split and entry.split) or folder.split
                    yield Labelled(path, folder.label, split, entry.group)
            elif entry.label is not None and (split := self._unsorted_split(path, entry)) in added:
                yield Labelled(path, self._class_in(entry.label), split, entry.group)
            elif split_named(split_folder(path)) in added:
                problems.add(UNLABELLED, path)
        warnings += problems.sentences()

    def _as_folder(self, label: str) -> str:
        return self.renaming.get(label) or self._unpadded.get(label, label)

    def _class_in(self, label: str) -> str:
        """A cell may hold more than the class, such as its boxes."""
        name = self._as_folder(label)
        named = self._unpadded.keys() & {each for each in label.split() if not each.isdecimal()}
        return named.pop() if name not in self._unpadded and len(named) == 1 else name

    def _folder_of(self, path: str) -> Labelled | None:
        while path and path not in self._folders:
            path = path.rpartition("/")[0]
        return self._folders.get(path)

    def _unsorted_split(self, path: str, entry: Entry | None) -> str:
        split = split_named(split_folder(path))
        return split if entry and entry.label is not None and split in self._layout.unsorted else ""

"""Which samples `leanloop evaluate` scores a checkpoint on."""

from contextlib import suppress
from pathlib import Path

from leanloop.config import Config
from leanloop.data.packed import PackedList
from leanloop.data.source import Data, Source
from leanloop.errors import UserError
from leanloop.images.datasets import ignores_root
from leanloop.images.index import Listing, count_files, list_files
from leanloop.images.layout import check_known
from leanloop.recipe.data import build_data
from leanloop.tools.trained import Trained


def labelled_samples(trained: Trained) -> tuple[str, Source]:
    """The split's name and its source: from `data.root`, or else from the run's own data."""
    data, settings = trained.cfg.data, trained.settings
    if data.datasets or settings.get("data.datasets"):
        if not ignores_root(data) or data.root == trained.saved["data"]["root"]:
            return _choose_split(trained, _datasets(trained))
        trained.cfg = trained.cfg.replace({"data.datasets": {}})
        return _folder(trained)
    is_named = data.source == settings["data.source"] and data.source not in ("folder", "stream")
    if is_named or not (data.root or settings["data.source"] == "folder"):
        return _choose_split(trained, _own(trained))
    return _folder(trained)


def _folder(trained: Trained) -> tuple[str, Source]:
    data, own = trained.cfg.data, trained.saved["data"]
    if data.root in (None, own["root"]):
        root, labels = own["root"], data.labels or own["labels"]
        if root and not Path(root).exists():
            raise UserError(f"The run's data is no longer at {root}. Name it with data.root.")
        trained.cfg = trained.cfg.replace({"data.root": root, "data.labels": labels})
    listing = list_files(_as_in_the_run(trained, "data.val_fraction", "data.split_seed").data)

    wanted = trained.cfg.evaluate.split
    split = _unseen_split(trained, listing) if wanted == "auto" else wanted
    files = PackedList(file for file, _ in listing.entries() if split in ("all", file.split))
    if not files:
        raise UserError(f"{listing.root} has no {split} images. Change evaluate.split.")
    check_known(
        {file.label for file in files}, trained.classes, str(listing.root), "the checkpoint"
    )
    numbers = {name: number for number, name in enumerate(trained.classes)}
    return split, trained.files(listing.base, PackedList((f.path, numbers[f.label]) for f in files))


def _unseen_split(trained: Trained, listing: Listing) -> str:
    if "test" in listing.given_splits:
        return "test"
    if "val" in listing.given_splits or trained.cfg.data.root == trained.saved["data"]["root"]:
        return "val"
    with suppress(UserError):  # a folder need not be trainable to be scored
        fingerprint = count_files(listing).fingerprints["train"]
        if trained.saved["training"]["fingerprints"]["train"].endswith(fingerprint):
            return "val"  # a copy of the training folder
    return "all"


def _datasets(trained: Trained) -> Data:
    data = trained.cfg.data
    if not data.datasets:
        raise UserError(
            "This run's samples come from your Datasets, which a checkpoint is not trusted to "
            "name. Add the run's experiment, or --config-path RUN/.hydra if you trust the run."
        )
    fields = data.fields or trained.settings.get("data.fields")
    count = data.num_classes or trained.settings["data.num_classes"]
    changes = {"data.fields": fields, "data.num_classes": count}
    trained.cfg = _as_in_the_run(trained, "seed", "data.split_seed").replace(changes)
    built = build_data(trained.cfg)
    if built.classes != trained.classes:
        raise UserError("The Dataset's classes are not the checkpoint's. Change data.datasets.")
    return built


def _own(trained: Trained) -> Data:
    cfg, settings = trained.cfg, trained.settings
    if settings["data.source"] == "stream":
        cfg = cfg.replace({"data.source": "stream"})
    # Code is named on the command line, never taken from the file.
    for key, value in (("data.source", cfg.data.source), ("data.function", cfg.data.function)):
        if value != settings[key]:
            raise UserError(f"This run's samples come from your code. Add {key}={settings[key]}.")
    sizes = (f"data.{key}" for key in ("num_classes", "train_samples", "val_samples"))
    trained.cfg = _as_in_the_run(trained, "seed", "data.source", "data.options", *sizes)
    return build_data(trained.cfg)


def _choose_split(trained: Trained, data: Data) -> tuple[str, Source]:
    cfg, splits = trained.cfg, data.splits
    unseen = "test" if "test" in splits else "val"
    split = unseen if cfg.evaluate.split == "auto" else cfg.evaluate.split
    if split not in splits:
        raise UserError(f"There is no {split} split. Set evaluate.split to {' or '.join(splits)}.")
    return split, splits[split]


def _as_in_the_run(trained: Trained, *keys: str) -> Config:
    return trained.cfg.replace({key: trained.settings[key] for key in keys})

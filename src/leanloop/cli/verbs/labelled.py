"""Which samples `leanloop evaluate` scores a checkpoint on."""

from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from leanloop.cli.verbs.trained import Trained
from leanloop.config.overrides import default_settings
from leanloop.config.references import given_again
from leanloop.config.schema import Config
from leanloop.data.packed import PackedList
from leanloop.data.source import Data, Source
from leanloop.store.upgrade import HOW_TO_READ
from leanloop.system.addresses import is_address
from leanloop.system.console import first_few, log, plain
from leanloop.system.errors import UserError
from leanloop.training.resume import contents
from leanloop.vision.images.datasets import ignores_root
from leanloop.vision.images.index import Listing, check_known, count_files, list_files
from leanloop.vision.images.labels import Labelled, classes_in, target_of
from leanloop.vision.images.notes import Notes, Reading, Unclear, as_is, with_readings
from leanloop.vision.images.reading import Reader
from leanloop.vision.images.twins import marks

_SPLITTING = ("data.val_fraction", "data.split_seed", "data.folds", "data.fold")


def labelled_samples(trained: Trained) -> tuple[str, Source]:
    """The split's name and its source: from `data.root`, or else from the run's own data."""
    data, settings = trained.cfg.data, trained.settings
    if data.datasets or settings["data.datasets"]:
        if not ignores_root(data) or data.root == trained.saved["data"]["root"]:
            return _choose_split(trained, _datasets(trained))
        trained.cfg = trained.cfg.replace({"data.datasets": {}})
        return _folder(trained)
    is_named = data.source == settings["data.source"] and data.source not in ("folder", "stream")
    if is_named or not (data.root or settings["data.source"] == "folder"):
        return _choose_split(trained, _own(trained))
    return _folder(trained)


def _folder(trained: Trained) -> tuple[str, Source]:
    listing, wanted = _listing(trained), trained.cfg.evaluate.split
    log.info(f"Labels: {listing.notes.labels_from}.")
    for line in listing.notes.warnings:
        log.warning(line)
    split = _unseen_split(trained, listing) if wanted == "auto" else wanted
    files = PackedList(file for file, _ in listing.entries() if split in ("all", file.split))
    root, kind, classes = listing.root.path, trained.kind, trained.classes
    if not files:
        raise UserError(f"{root} has no {split} images. Change evaluate.split.")
    if wanted not in ("train", "all"):
        files = _without_training_images(trained, listing, files)
    found = {name for file in files for name in classes_in(kind, file.label)}
    check_known(found, classes, str(root), "the checkpoint")
    if kind == "regression" and (theirs := listing.target_names) != classes:
        what = f"The run predicts {first_few(classes)}, and {root} gives {first_few(theirs)}."
        if max(len(theirs), len(classes)) > 1:
            reading = Reading("For the run's targets", {"data.label_column": classes})
            raise UserError(with_readings(what, [reading]))
        if listing.headings and not trained.cfg.data.label_columns:
            raise UserError(f"{what} Name the column to score against with data.label_column.")
        log.info(what)
    numbers = {name: number for number, name in enumerate(classes)}
    index = PackedList((file.path, target_of(kind, file.label, numbers)) for file in files)
    return split, trained.files(listing.base, index)


def _without_training_images(
    trained: Trained, listing: Listing, files: PackedList[Labelled]
) -> PackedList[Labelled]:
    is_own = str(listing.root.path) == trained.saved["data"]["root"]
    if is_own and "copies" in trained.saved["data"]["as_is"]:
        return files  # as the run itself scored them
    if not (trained_on := trained.saved["trained_on"] or _marks_from_folder(trained)):
        log.info("The checkpoint does not list its training images, so none is left out.")
        return files
    found = marks(str(listing.base), [file.path for file in files])
    is_seen = np.isin(found, trained_on["marks"]) & (found != 0)
    if not (count := np.count_nonzero(is_seen)):
        return files
    what = f"images that the run trained on, such as {plain(files[int(is_seen.argmax())].path)}"
    if count == len(files) or not trained_on["is_whole"]:
        share = "only" if count == len(files) else "more than can be listed of the"
        text = f"{listing.root.path} holds {share} {what}. Name a folder without them."
        reading = Reading("To score them all the same", {"evaluate.split": "all"})
        raise UserError(with_readings(text, [reading]))
    log.warning(f"{count:,} {what}, are left out. evaluate.split=all scores them too.")
    return PackedList(compress(files, ~is_seen))


def _marks_from_folder(trained: Trained) -> dict[str, Any] | None:
    """Those of the run's training images, if its folder is still there."""
    settings, root = trained.settings, trained.saved["data"]["root"]
    if settings["data.source"] != "folder" or settings["data.datasets"] or not root:
        return None
    how = {f"data.{key}": value for key, value in trained.saved["data"].items()}
    with suppress(UserError, Unclear):
        listing = list_files(_as_in_the_run(trained, *_SPLITTING).replace(how).data, trained.kind)
        paths = [path for some, _, _ in listing.columns("train") for path in some]
        return {"marks": marks(str(listing.base), paths), "is_whole": True}
    return None


def _listing(trained: Trained) -> Listing:
    """Read as the run's own folder was, except where the command says otherwise."""
    data, own, defaults = trained.cfg.data, trained.saved["data"], default_settings()["data"]
    if is_own := data.root in (None, own["root"]):
        if own["root"] and not (is_address(own["root"]) or Path(own["root"]).exists()):
            raise UserError(
                f"The run's data is no longer at {own['root']}. Name it with data.root."
            )
        labels = own["labels"] if data.labels is None else data.labels
        trained.cfg = trained.cfg.replace({"data.root": own["root"], "data.labels": labels})
    typed = _as_in_the_run(trained, *_SPLITTING)
    unset = [key for key in HOW_TO_READ if getattr(data, key) == defaults[key]]
    cfg = typed.replace({f"data.{key}": own[key] for key in unset})
    if not is_own:  # another folder may be laid out differently, and too small for the folds
        for each in (cfg, cfg.replace({"data.folds": None, "data.group_column": None})):
            try:
                if (listing := list_files(each.data, trained.kind)).files:
                    return listing
            except UserError:
                continue
            except Unclear:
                typed = each
                break
        cfg = typed.replace({"data.folds": None})
    return Reader(list_files, cfg.data, trained.kind, may_change_task=False)(Notes())


def _unseen_split(trained: Trained, listing: Listing) -> str:
    if "test" in listing.given_splits:
        return "test"
    if "val" in listing.given_splits or trained.cfg.data.root == trained.saved["data"]["root"]:
        return "val"
    with suppress(UserError, Unclear):  # a folder need not be trainable to be scored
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
    fields = data.fields or trained.settings["data.fields"]
    count = data.num_classes or trained.settings["data.num_classes"]
    changes = {"data.fields": fields, "data.num_classes": count} | _task_of(trained)
    trained.cfg = _as_in_the_run(trained, "seed", "data.split_seed").replace(changes)
    built = trained.recipe.build_data(trained.cfg)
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
    options = given_again(cfg, "data.options", settings["data.options"])
    trained.cfg = _as_in_the_run(trained, "seed", "data.source", *sizes).replace(
        {"data.options": options} | _task_of(trained)
    )
    return trained.recipe.build_data(trained.cfg)


def _task_of(trained: Trained) -> dict[str, str]:
    """The task decides what a label is."""
    return {"task.name": trained.kind} if trained.cfg.task.maker == "classification" else {}


def _choose_split(trained: Trained, data: Data) -> tuple[str, Source]:
    cfg, splits = trained.cfg, data.splits
    unseen = "test" if "test" in splits else "val"
    split = unseen if cfg.evaluate.split == "auto" else cfg.evaluate.split
    if split not in splits:
        raise UserError(f"There is no {split} split. Set evaluate.split to {' or '.join(splits)}.")
    before, now = trained.saved["training"]["contents"], contents(data)
    has_moved = all(before.get(name, now.get(name)) != now.get(name) for name in ("train", split))
    if trained.has_own_datasets and has_moved and "changed_files" not in cfg.data.as_is:
        text = (
            f"Both train and {split} hold other samples than in the run, so {split} may hold some "
            "that the run trained on."
        )
        reading = Reading("If it holds none", as_is(cfg.data, "changed_files"))
        raise UserError(with_readings(text, [reading]))
    return split, splits[split]


def _as_in_the_run(trained: Trained, *keys: str) -> Config:
    return trained.cfg.replace({key: trained.settings[key] for key in keys})

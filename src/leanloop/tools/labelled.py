"""Which samples `leanloop evaluate` scores a checkpoint on."""

from contextlib import suppress
from pathlib import Path

from leanloop.config import Config
from leanloop.console import for_shell, log
from leanloop.data.packed import PackedList
from leanloop.data.source import Data, Source
from leanloop.errors import UserError
from leanloop.images.datasets import ignores_root
from leanloop.images.index import Listing, check_known, count_files, list_files
from leanloop.images.labels import classes_in, target_of
from leanloop.images.notes import Notes, as_typed
from leanloop.metadata import HOW_TO_READ
from leanloop.overrides import default_settings
from leanloop.recipe.data import build_data
from leanloop.references import given_again
from leanloop.tools.trained import Trained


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
    split = _unseen_split(trained, listing) if wanted == "auto" else wanted
    files = PackedList(file for file, _ in listing.entries() if split in ("all", file.split))
    root, kind, classes = listing.root.path, trained.kind, trained.classes
    if not files:
        raise UserError(f"{root} has no {split} images. Change evaluate.split.")
    found = {name for file in files for name in classes_in(kind, file.label)}
    check_known(found, classes, str(root), "the checkpoint")
    theirs = listing.target_names
    if kind == "regression" and theirs != classes and max(len(theirs), len(classes)) > 1:
        columns = as_typed({"data.label_column": classes})
        raise UserError(f"{root} has other targets than the checkpoint. Add {for_shell(*columns)}")
    if kind == "regression" and theirs != classes:
        log.warning(f"The run predicts {classes[0]!r}, which is scored against {theirs[0]!r}.")
    numbers = {name: number for number, name in enumerate(classes)}
    index = PackedList((file.path, target_of(kind, file.label, numbers)) for file in files)
    return split, trained.files(listing.base, index)


def _listing(trained: Trained) -> Listing:
    """Read as the run's own folder was, except where the command says otherwise."""
    data, own, defaults = trained.cfg.data, trained.saved["data"], default_settings()["data"]
    if is_own := data.root in (None, own["root"]):
        if own["root"] and not Path(own["root"]).exists():
            raise UserError(
                f"The run's data is no longer at {own['root']}. Name it with data.root."
            )
        labels = own["labels"] if data.labels is None else data.labels
        trained.cfg = trained.cfg.replace({"data.root": own["root"], "data.labels": labels})
    typed = _as_in_the_run(
        trained, "data.val_fraction", "data.split_seed", "data.folds", "data.fold"
    )
    unset = [key for key in HOW_TO_READ if getattr(data, key) == defaults[key]]
    cfg = typed.replace({f"data.{key}": own[key] for key in unset})
    if not is_own:  # another folder may be laid out differently, and too small for the folds
        for each in (cfg, cfg.replace({"data.folds": None, "data.group_column": None})):
            with suppress(UserError):
                if (listing := list_files(each.data, trained.kind)).files:
                    return listing
        cfg = typed.replace({"data.folds": None})
    with (notes := Notes()).beside_refusals():
        return list_files(cfg.data, trained.kind, notes)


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
    fields = data.fields or trained.settings["data.fields"]
    count = data.num_classes or trained.settings["data.num_classes"]
    changes = {"data.fields": fields, "data.num_classes": count} | _task_of(trained)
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
    options = given_again(cfg, "data.options", settings["data.options"])
    trained.cfg = _as_in_the_run(trained, "seed", "data.source", *sizes).replace(
        {"data.options": options} | _task_of(trained)
    )
    return build_data(trained.cfg)


def _task_of(trained: Trained) -> dict[str, str]:
    """The task decides what a label is."""
    return {"task.name": trained.kind} if trained.cfg.task.maker == "classification" else {}


def _choose_split(trained: Trained, data: Data) -> tuple[str, Source]:
    cfg, splits = trained.cfg, data.splits
    unseen = "test" if "test" in splits else "val"
    split = unseen if cfg.evaluate.split == "auto" else cfg.evaluate.split
    if split not in splits:
        raise UserError(f"There is no {split} split. Set evaluate.split to {' or '.join(splits)}.")
    return split, splits[split]


def _as_in_the_run(trained: Trained, *keys: str) -> Config:
    return trained.cfg.replace({key: trained.settings[key] for key in keys})

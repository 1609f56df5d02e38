"""Building the Datasets that `data.datasets` names, and checking their samples and splits."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from leanloop.config.overrides import default_settings
from leanloop.config.plugins import build, locate_target
from leanloop.config.schema import GIVEN, Config, DataConfig, Target, TaskKind
from leanloop.config.unread import refuse_unread
from leanloop.data import conventions, probes
from leanloop.data.seeding import like_a_worker, seed_position
from leanloop.data.source import Data, Machine, Unreadable
from leanloop.data.streams.numbered import Numbered
from leanloop.system.console import log
from leanloop.system.errors import UserError
from leanloop.vision.images.colour import is_deep_grey
from leanloop.vision.images.dataset_source import DatasetSource, items_of
from leanloop.vision.images.notes import Reading, as_is, with_readings
from leanloop.vision.images.questions.pixels import ask_about_images

PROBES = 50  # samples that are tried, to find a readable one or the range of the pixels
LIBRARY_DATASETS = ("torchvision.datasets.", "datasets.arrow_dataset")  # by their modules


def open_datasets(cfg: Config, machine: Machine, kind: TaskKind | None) -> Data:
    """`kind` is None unless the task wants (input, label)."""
    takes_pairs, are_classes = kind is not None, kind == "classification"
    specs: dict[str, Target] = {split: spec for split, spec in cfg.data.datasets.items() if spec}
    if "train" not in specs:
        raise UserError("data.datasets needs a train entry. val and test are optional.")
    given, datasets = cfg.origin.given.get("datasets", {}), {}

    def build_all() -> None:
        for split, spec in specs.items():
            if spec.get("_target_") == GIVEN and split in given:
                datasets[split] = given[split]
            if split not in datasets:
                datasets[split] = _build(cfg.data, split, spec)

    machine.once(build_all)  # one rank goes first, in case there is something to download
    build_all()
    streams = {
        split: _numbered(cfg, split, datasets[split], machine)
        for split in specs
        if isinstance(datasets[split], IterableDataset)
    }
    splits = {split: _open(cfg, split, (datasets | streams)[split], takes_pairs) for split in specs}
    classes = _classes(cfg.data, splits, kind)
    for source in splits.values():
        # A task of one's own may take soft labels or masks.
        if are_classes and (cfg.task.maker == "classification" or _is_one(source.first_label)):
            source.numbers = {name: number for number, name in enumerate(classes)}
        source.has_flags = cfg.task.maker == "multilabel" and "unknown_labels" not in cfg.data.as_is
    refuse_unread(cfg, ["data.root"] * ignores_root(cfg.data), "your Dataset")
    if "copies" not in cfg.data.as_is:
        machine.once(lambda: _check_held_out(cfg.data, specs, splits))
    if "val" not in splits:
        log.warning("data.datasets has no val entry, so nothing is validated.")
    return Data({split: splits[split] for split in ("train", *splits)}, classes, streams=streams)


def _numbered(cfg: Config, split: str, stream: Any, machine: Machine) -> Numbered:
    """An epoch is the stream's length, or `data.train_samples` where that need not be counted."""
    is_train = split == "train"
    numbered = Numbered(stream, f"data.datasets.{split}", cfg.seed, machine, is_endless=is_train)
    known = len(stream) if hasattr(stream, "__len__") and numbered.readers == 1 else None
    if is_train:
        is_chosen = cfg.data.train_samples != default_settings()["data"]["train_samples"]
        if is_chosen or (cfg.trainer.max_steps and not known):
            known = cfg.data.train_samples
            log.info(f"{known:,} samples of the stream count as an epoch (data.train_samples).")
    together = cfg.loader.batch_size * numbered.readers
    numbered.set_length(known, together * (cfg.trainer.accumulate_steps if is_train else 1))
    return numbered


def ignores_root(data: DataConfig) -> bool:
    """Whether `data.root` is set, and no Dataset has an argument such as `${data.root}/train`."""
    texts = [os.path.expanduser(x) for x in tree_leaves(data.datasets) if isinstance(x, str)]
    paths = [os.path.abspath(text) for text in texts if "/" in text or os.path.exists(text)]
    return data.root is not None and not any(Path(p).is_relative_to(data.root) for p in paths)


def _build(data: DataConfig, split: str, spec: Target) -> Any:
    locate_target(f"data.datasets.{split}", spec)  # an import may draw random numbers
    with like_a_worker():  # the same draws for each split, so that a random split holds
        seed_position(data.split_seed, 0)
        return build(f"data.datasets.{split}", spec)


def _check_held_out(
    data: DataConfig, specs: dict[str, Target], splits: dict[str, DatasetSource]
) -> None:
    train = splits["train"]

    def input_of(sample: Any) -> Any:  # all of it, if only the task knows what the model sees
        return sample if train.first_label is None else train.select(sample)[0]

    for name in (name for name in splits if name != "train"):
        is_built = specs[name]["_target_"] != GIVEN and not splits[name].is_stream
        if is_built and splits[name].contents() != probes.contents(_build(data, name, specs[name])):
            fault = (
                "holds other samples each time that it is built, so it may share some with train, "
                "and the run could not resume. Seed whatever splits it, as in default_rng(0)."
            )
        elif shared := probes.overlap(train.probed(), splits[name].probed(), input_of):
            fault = (
                f"is not held out: {shared} are in train too. Give the splits different parts of "
                "one division, or different seeds if they make their samples."
            )
        else:
            continue
        reading = Reading("To go on all the same", as_is(data, "copies"))
        raise UserError(with_readings(f"data.datasets.{name} {fault}", [reading]))


def _open(cfg: Config, split: str, dataset: Any, takes_pairs: bool) -> DatasetSource:
    kind = type(dataset.stream if isinstance(dataset, Numbered) else dataset)
    what = f"data.datasets.{split} is a {kind.__name__}"
    if isinstance(dataset, Mapping):
        raise UserError(f"{what} of {list(dataset)}. Choose one of them, as with split: train.")
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f"{what}. It needs __len__ and __getitem__, or to be an IterableDataset.")
    if not len(dataset):
        raise UserError(f"{what} with no samples. Check its arguments.")
    source = DatasetSource(dataset, split, cfg.data, cfg.augment, cfg.data.fields)

    _, sample = next(_readable(source))
    if takes_pairs and isinstance(sample, Mapping) and not source.fields:
        source.fields = conventions.input_and_label(sample)
    parts = _parts(source.select(sample))
    if takes_pairs and (len(parts) < 2 or isinstance(parts[0], str | bytes)):
        raise UserError(
            f"{what} that gives {', '.join(type(part).__name__ for part in parts)}. The task needs "
            "a tensor, an array or a PIL image, and then a label. See data.fields."
        )
    if cfg.task.maker in get_args(TaskKind) and len(parts) > 2:  # the rest may not even collate
        source.fields = (source.fields or [0, 1])[:2]
    if split == "train" and isinstance(parts[0], Image.Image) and is_deep_grey(parts[0]):
        images = ((name, _parts(source.select(each))[0]) for name, each in _readable(source))
        ask_about_images(images, cfg.data)
    source.first_label = parts[1] if takes_pairs else None
    source.is_center_cropped = isinstance(parts[0], Image.Image) and _leaves_images_alone(dataset)
    if (labels := conventions.listed_labels(dataset, source.label_key)) is not None:
        source.fingerprint = hashlib.sha256(labels.astype(str).tobytes()).hexdigest()[:16]
    return source


def _readable(source: DatasetSource) -> Iterator[tuple[str, Any]]:
    """At least one raw sample, each with its name."""
    step = 1 if source.is_stream else max(1, len(source) // PROBES)
    indices, problems = range(0, len(source), step)[: 2 * PROBES], []
    for index in indices:
        try:
            with probes.probing():
                sample = source.raw(index, seed_position(0, index))
            yield source.name(index), sample
        except Unreadable as problem:
            problems.append(str(problem))
    if len(problems) == len(indices):
        where = f"data.datasets.{source.split}"
        raise UserError(f"No sample can be read ({problems[-1]}). Check {where}.")


def _classes(
    data: DataConfig, splits: dict[str, DatasetSource], kind: TaskKind | None
) -> list[str]:
    names = {name: conventions.class_names(s.described, s.label_key) for name, s in splits.items()}
    train, label = splits["train"], splits["train"].first_label
    if names["train"]:
        return conventions.agreed_classes(names.values(), "The splits' Datasets") or []
    if isinstance(label, str) and not label.isdecimal():
        return sorted(set(map(str, train.raw_labels())) - {"-1"})
    count = data.num_classes
    if kind in ("multilabel", "regression"):
        count = count or np.size(np.asarray(label))
    elif kind and not count:
        if data.datasets["train"] != {"_target_": GIVEN} or not _is_one(label):
            raise UserError("The Dataset has no `classes`. Say how many: data.num_classes=N")
        count = int(train.raw_labels().astype(int).max()) + 1
    return [str(number) for number in range(count or 0)]


def _is_one(label: Any) -> bool:
    return isinstance(label, str | int | float) or getattr(label, "shape", None) in ((), (1,))


def _parts(sample: Any) -> list[Any]:
    return [part for _, part in items_of(sample)]


def _leaves_images_alone(dataset: Any) -> bool:
    """Only of a library's class is that known. Any other may do anything in `__getitem__`."""
    if type(dataset) is Subset:
        return _leaves_images_alone(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_leaves_images_alone, dataset.datasets))
    own = getattr(dataset, "__dict__", {})
    code = [part for name, part in own.items() if callable(part) and name != "target_transform"]
    modules = (getattr(each, "__module__", None) or "" for each in (type(dataset), *code))
    is_formatted = own.get("_format_type")  # as Hugging Face's `with_transform` leaves it
    return not is_formatted and all(module.startswith(LIBRARY_DATASETS) for module in modules)

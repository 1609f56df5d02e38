"""leanloop predict: label a file, or every image under a folder."""

from collections.abc import Callable, Iterator
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from leanloop.cli.verbs.trained import load_pretrained, load_trained
from leanloop.config.schema import Config, TaskKind
from leanloop.data.packed import PackedList
from leanloop.data.storage import remote
from leanloop.memory.budget import START
from leanloop.memory.buffers import OverBudget, allocate, require_room
from leanloop.run.guard import Guard
from leanloop.run.run_dir import choose_run_dir
from leanloop.store.files import write_csv, writing
from leanloop.store.outputs import refuse_foreign, remove_own
from leanloop.system.addresses import as_path, is_address
from leanloop.system.console import log, progress_bar
from leanloop.system.errors import UserError
from leanloop.training.recipe import Recipe
from leanloop.vision.images.folder import Index
from leanloop.vision.images.labels import LabelReader
from leanloop.vision.images.mounting import is_archive, root_of
from leanloop.vision.models.heads import head_names, last_layer

# Between the path and, except for a classification, a column for each class or target.
_COLUMNS = {"classification": ["label", "confidence"], "multilabel": ["label"], "regression": []}


def main(cfg: Config, recipe: Recipe, guard: Guard) -> None:
    cfg = cfg.replace({"data.max_skipped": 1.0})  # whatever can be read is worth labelling
    only_embeds = cfg.predict.save == "embeddings" and not cfg.checkpoint
    if only_embeds and not cfg.data.root:
        raise UserError("Name a file or a folder to embed with data.root=PATH.")
    trained = load_pretrained(cfg, recipe) if only_embeds else load_trained(cfg, recipe)
    cfg, classes = trained.cfg, trained.classes
    base, index = _find_images(cfg)
    source = trained.files(base, index)
    out = choose_run_dir(cfg.run_dir, "predict")
    header = ["path"] if only_embeds else ["path", *_COLUMNS[trained.kind]]
    if trained.kind != "classification":
        header += [f"{name} (predicted)" if name in header else name for name in classes]
    refuse_foreign(out, "predictions.csv", f"{cfg.predict.save}.npy")
    vectors = _Vectors(cfg, len(index), out / f"{cfg.predict.save}.npy")
    embeddings = _watch_head(trained.model) if cfg.predict.save == "embeddings" else None
    labelled = 0

    def rows() -> Iterator[list[object]]:
        nonlocal labelled
        for batch, logits in trained.logits(
            source, "unlabelled", guard, out / "predict_skipped.csv"
        ):
            if cfg.predict.save != "none":
                vectors.add(embeddings() if embeddings else logits)
            for n, answers in zip(batch.indices, trained.answers(logits).numpy(), strict=True):
                yield [index[n][0], *_cells(trained.kind, answers, classes)][: len(header)]
            labelled += batch.size

    write_csv(out / "predictions.csv", header, rows())
    remove_own(out, "logits.npy", "embeddings.npy")
    if not labelled:
        raise UserError(f"No image under {cfg.data.root} can be read. Fix the files named above.")
    left_out = f"; {len(index) - labelled:,} unreadable left out" if labelled < len(index) else ""
    done = "Listed" if only_embeds else "Labelled"
    log.info(f"{done} {labelled:,} images{left_out}: {out / 'predictions.csv'}")
    vectors.save()


def _cells(kind: TaskKind, answers: np.ndarray, classes: list[str]) -> list[object]:
    if kind == "regression":
        return [float(str(value)) for value in answers]  # with float32's own digits
    if kind == "multilabel":
        label = LabelReader(kind).text(tuple(compress(classes, answers > 0.5)))
        return [label, *(round(each, 6) for each in answers.tolist())]
    return [classes[answers.argmax()], round(float(answers.max()), 6)]


def _watch_head(model: nn.Module) -> Callable[[], Tensor]:
    """Gives a function that returns what went into the head in the latest batch."""
    latest: dict[str, Tensor] = {}
    for name in filter(None, head_names(model) or [last_layer(model)]):
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs, name=name: latest.update({name: inputs[0].flatten(1)})
        )

    def embeddings() -> Tensor:
        if not (parts := list(latest.values())):
            raise UserError(
                "This model has no head whose input could be saved. Use predict.save=logits, or "
                "give the model a `head_name`."
            )
        # As timm does for a pair of heads: one vector if they are alike, and else side by side.
        is_alike = len({part.shape for part in parts}) == 1
        return torch.stack(parts).mean(0) if is_alike else torch.cat(parts, 1)

    return embeddings


def _find_images(cfg: Config) -> tuple[Path, Index]:
    if not cfg.data.root:
        raise UserError("Name a file or a folder to label with data.root=PATH.")
    root = as_path(cfg.data.root)
    is_file = bool(remote.describe(str(root))) if is_address(root) else root.is_file()
    is_one_image = is_file and not is_archive(str(root))
    names = [root.name] if is_one_image else root_of(cfg.data).images()
    entries = ((name, 0) for name in progress_bar("Indexing", names, unit=" files"))
    index: Index = PackedList(entries, cfg.data.storage)
    if not index:
        raise UserError(f"{root} holds no images. Change data.root.")
    return root.parent if is_one_image else root, index


class _Vectors:
    """A row for each line of predictions.csv, in one buffer. A list and a final `cat` would need
    twice the memory, and find that out only at the end."""

    def __init__(self, cfg: Config, most: int, path: Path) -> None:
        self._memory, self._most, self._path = cfg.memory, most, path
        self._mapped = path.with_suffix(".mapped")
        self._buffer: Tensor | None = None
        self._rows = 0

    def add(self, vectors: Tensor) -> None:
        if self._buffer is None:
            self._buffer = self._allocate((self._most, vectors.shape[1]))
        self._buffer[self._rows : self._rows + len(vectors)] = vectors
        self._rows += len(vectors)

    def save(self) -> None:
        if self._buffer is None:
            return
        with writing(self._path) as file:
            np.save(file, self._buffer[: self._rows].numpy())
        self._buffer = None
        self._mapped.unlink(missing_ok=True)
        log.info(f"A row for each of them: {self._path}")

    def _allocate(self, shape: tuple[int, int]) -> Tensor:
        self._mapped.unlink(missing_ok=True)
        try:
            # As much again must be left for the batches.
            require_room(2 * 4 * shape[0] * shape[1], self._memory.limit, "", "", START)
            return allocate(shape, torch.float32, self._memory.preallocate)
        except OverBudget:
            log.info(f"{self._path.name} does not fit memory.limit, so it goes to a mapped file.")
        try:
            return allocate(shape, torch.float32, path=self._mapped)
        except OSError as error:
            raise UserError(f"{error}. Choose a run_dir with more room.") from None

"""Loading initial weights into a model from a file, however that was saved."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanloop.store.saved import read_saved
from leanloop.system.console import first_few, log, plain
from leanloop.system.errors import UserError
from leanloop.vision.models.heads import last_layer

State = dict[str, Tensor]
_USUAL_KEYS = ("model", "state_dict", "model_state_dict")  # these win over an average, say
_WRAPPERS = ("module", "_orig_mod")  # what DDP, AveragedModel and torch.compile add to a name
_COUNTERS = re.compile(r"(.*\.)?(num_batches_tracked|n_averaged)$")


def load_weights(
    model: nn.Module,
    path: Path,
    heads: list[str],
    classes: list[str] | None,
    spare: re.Pattern[str] = _COUNTERS,
) -> None:
    """Everything must fit but the head, which stays new if the classes differ.

    The weights may be under any key of the file, and their names may have any prefix. Names that
    match `spare` may be left over.
    """
    saved, own = read_saved(path, skip_objects=True), model.state_dict()
    names = {_bare(key): key for key in own}
    in_head = tuple(f"{_bare(head)}." for head in heads)
    body = [name for name in names if not (name.startswith(in_head) or _COUNTERS.match(name))]

    def fits(state: State, name: str) -> bool:
        mine = own[names[name]]
        if name not in state or not isinstance(mine, Tensor) or is_lazy(mine):
            return name in state
        return bool(getattr(state[name], "shape", None) == mine.shape)

    def misfits(state: State) -> list[str]:
        extra = [n for n in state if n not in names and not n.startswith(in_head)]
        extra = [n for n in extra if not (_COUNTERS.match(n) or spare.match(n))]
        return [name for name in body if not fits(state, name)] + extra

    anchor = next(iter(body or names), "")
    found = list(_state_dicts(saved, anchor))
    if not found:
        raise UserError(f"{path} holds no state dict. Save model.state_dict(), not the model.")
    wrapper = f"{anchor.partition('.')[0]}."  # the file may be of a network that this model wraps
    wrapped = [
        (place, {wrapper + name: value for name, value in state.items()})
        for place, state in _state_dicts(saved, anchor.removeprefix(wrapper))
    ]
    by_name = {name: own[key] for name, key in names.items()}
    candidates = [(place, _with_grey_filters(state, by_name)) for place, state in found + wrapped]
    place, state = min(candidates, key=lambda each: len(misfits(each[1])))
    if wrong := misfits(state):
        raise UserError(
            f"{path} is for another model ({first_few(wrong, 2)}). Change model or model.weights."
        )
    head_names = [name for name in names if name.startswith(in_head)]
    theirs = saved.get("classes")
    same_classes = classes is None or not isinstance(theirs, list) or theirs == classes
    new_head = not (same_classes and all(fits(state, name) for name in head_names))
    kept = {name for name in names if fits(state, name)}
    if new_head:  # whose hidden layers know nothing of the classes
        last = tuple(f"{_bare(head)}.{last_layer(model.get_submodule(head))}" for head in heads)
        kept -= {name for name in head_names if name.startswith(last)}
    model.load_state_dict({names[name]: state[name] for name in kept}, strict=False)
    where = f" ({plain(place)})" if len(found) > 1 and place else ""
    log.info(f"Weights from {path}{where}{', with a new head' if new_head else ''}.")


def take_grey_images(model: nn.Module) -> None:
    """Adding up the first layer's RGB filters gives a grey image the same response as before."""
    first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    if first is not None and first.in_channels == 3 and first.groups == 1:
        first.in_channels = 1
        first.weight = nn.Parameter(first.weight.detach().sum(1, True), first.weight.requires_grad)
        if hasattr(model, "transform_input"):  # torchvision's Inception models rescale R, G and B
            model.transform_input = False  # type: ignore[assignment]


def _with_grey_filters(state: State, own: State) -> State:
    """For a model whose first layer takes one channel where the file's takes three."""
    for name, mine in own.items():
        theirs = state.get(name)
        is_filter = isinstance(theirs, Tensor) and theirs.dim() == 4 and not is_lazy(mine)
        if theirs is not None and is_filter:
            is_grey = (theirs.shape[1], mine.shape[1:2]) == (3, (1,))
            return state | {name: theirs.sum(1, True)} if is_grey else state
    return state


def _state_dicts(saved: dict[Any, Any], anchor: str, path: str = "") -> Iterator[tuple[str, State]]:
    """Each dict of tensors with its place, and each part of one that has `anchor` in it."""
    if path.count("/") < 3:
        for key in sorted(saved, key=lambda key: key not in _USUAL_KEYS):
            if isinstance(saved[key], dict) and "optim" not in str(key):
                yield from _state_dicts(saved[key], anchor, f"{path}{key}/")
    if any(isinstance(value, Tensor) for value in saved.values()):
        state = {
            _bare(str(key)): value
            for key, value in saved.items()
            if isinstance(value, Tensor) or str(key).endswith("_extra_state")
        }
        prefixes = [n.removesuffix(anchor) for n in state if f".{n}".endswith(f".{anchor}")]
        for prefix in sorted(prefixes, key=lambda each: each != "model.") or [""]:
            part = {n.removeprefix(prefix): v for n, v in state.items() if n.startswith(prefix)}
            yield (path + prefix).rstrip("/."), part


def _bare(name: str) -> str:
    name = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    # torchvision's own download still spells "norm1" as "norm.1".
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", name)

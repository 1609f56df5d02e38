"""Loading initial weights into a model, from a file or from Hugging Face."""

import re
import threading
from pathlib import Path

from torch import Tensor, nn

from leanloop.console import first_few, log
from leanloop.errors import UserError
from leanloop.saved import read_saved

HUB_PATIENCE_SECONDS = 8


def load_weights(model: nn.Module, path: Path, head: str, classes: list[str] | None) -> None:
    """Everything must fit but the head, which stays new if the classes differ."""
    saved = read_saved(path)
    state: dict[str, Tensor] = saved.get("model", saved.get("state_dict", saved))
    if not isinstance(state, dict):
        raise UserError(f"{path} holds no state dict. Change model.weights.")
    # torchvision's own download still spells "norm1" as "norm.1".
    state = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", k): v for k, v in state.items()
    }
    own = model.state_dict()

    def fits(key: str) -> bool:
        return bool(getattr(state.get(key), "shape", None) == own[key].shape)

    head_keys = {key for key in own if head and key.startswith(f"{head}.")}
    body = [key for key in own if key not in head_keys and "num_batches_tracked" not in key]
    wrong = [key for key in body if not fits(key)] + [key for key in state if key not in own]
    if wrong:
        raise UserError(
            f"{path} is for another model ({first_few(wrong, 2)}). Change model or model.weights."
        )
    same_classes = classes is None or saved.get("classes", classes) == classes
    new_head = not (same_classes and all(map(fits, head_keys)))
    kept = {key: value for key, value in state.items() if not (new_head and key in head_keys)}
    model.load_state_dict(kept, strict=False)
    log.info(f"Weights from {path}{', with a new head' if new_head else ''}.")


def fetch_pretrained(repository: str) -> Path:
    import huggingface_hub as hub

    name = "model.safetensors"
    if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
        return Path(cached)
    outcome = [f"no answer in {HUB_PATIENCE_SECONDS} s"]

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, name))
            outcome.clear()
        except Exception as error:
            outcome[0] = _first_line(error)

    # Behind a firewall the client waits and retries for minutes, so ask first, with a deadline.
    question = threading.Thread(target=ask, daemon=True)
    question.start()
    question.join(HUB_PATIENCE_SECONDS)
    if not outcome:
        try:
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:
            outcome.append(_first_line(error))
    raise UserError(
        f"Cannot fetch the pretrained weights {repository} from Hugging Face ({outcome[0]}). "
        "Give a local file with model.weights=FILE, or use model.pretrained=false."
    )


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:120]

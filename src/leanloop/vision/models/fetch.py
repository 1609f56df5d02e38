"""Getting a file of pretrained weights: from a cache, Hugging Face or an address."""

from collections.abc import Callable
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from urllib.request import Request, urlopen

import torch

from leanloop.store.saved import Damaged, read_saved
from leanloop.system.console import log
from leanloop.system.errors import UserError, first_line, raise_if_out_of_memory

PATIENCE_SECONDS = 8
HUB_FILE = "model.safetensors"


def fetch_pretrained(repository: str | None = None, url: str | None = None) -> Path:
    """The same weights may be at both places. Both caches are tried before either download."""
    import huggingface_hub as hub

    downloads: dict[str, Callable[[], Path]] = {}
    if repository:
        if isinstance(cached := hub.try_to_load_from_cache(repository, HUB_FILE), str):
            return Path(cached)
        downloads[f"{repository} on Hugging Face"] = partial(_from_hugging_face, repository)
    if url:
        file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])  # as torchvision's
        if file.exists():
            return file
        downloads[url] = partial(_from_address, url, file)

    failures: list[str] = []
    for place, download in downloads.items():
        try:
            path = download()
        except Exception as error:  # each client has errors of its own
            raise_if_out_of_memory(error)
            failures.append(f"{place} ({first_line(error)})")
            continue
        if failures:
            log.warning(f"The weights come from {place}, and not from {failures[0]}.")
        return path
    raise UserError(
        f"Cannot fetch the pretrained weights from {' or '.join(failures)}. Give a local file with "
        "model.weights=FILE, or use model.pretrained=false."
    )


def _from_hugging_face(repository: str) -> Path:
    import huggingface_hub as hub

    _ask_first(lambda: hub.get_hf_file_metadata(hub.hf_hub_url(repository, HUB_FILE)))
    return Path(hub.hf_hub_download(repository, HUB_FILE))


def _from_address(url: str, file: Path) -> Path:
    _ask_first(lambda: urlopen(Request(url, method="HEAD")).close())
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.hub.download_url_to_file(url, str(file), progress=False)
    try:
        read_saved(file, skip_objects=True)
    except Damaged:  # half a file, or a proxy's login page, would stay in the cache for good
        file.unlink()
        raise OSError("what came was no whole file of weights") from None
    return file


def _ask_first(question: Callable[[], object]) -> None:
    """Behind a firewall a client waits and retries for minutes, so this one has a deadline."""
    with ThreadPool(1) as pool:  # unlike an executor's, its thread does not hold up the exit
        answer = pool.apply_async(question)
        answer.wait(PATIENCE_SECONDS)
        if not answer.ready():
            raise TimeoutError(f"no answer in {PATIENCE_SECONDS} s")
        answer.get()

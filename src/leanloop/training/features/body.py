"""A frozen model up to its head, as a function whose result depends on one image alone."""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import PIL
import torch
from torch import Tensor, nn

from leanloop import __version__
from leanloop.config.schema import Config
from leanloop.parts.hardware import Hardware
from leanloop.parts.model import evaluating
from leanloop.vision.images.normalize import Normalize
from leanloop.vision.models.heads import head_names

PIXELS_AT_ONCE = {"cpu": 8 * 224**2, "cuda": 32 * 224**2}


@dataclass
class Body:
    model: nn.Module
    normalize: Normalize
    hardware: Hardware
    batch_size: int  # not the loader's, since a kernel's rounding depends on it
    width: int = 0
    digest: str = ""  # of all that decides an image's features, apart from its pixels

    @classmethod
    def of(
        cls, cfg: Config, model: nn.Module, normalize: Normalize, hardware: Hardware
    ) -> Self | None:
        """None if the model does anything but call its head once, on a vector, and return that."""
        pixels = PIXELS_AT_ONCE.get(hardware.device.type, PIXELS_AT_ONCE["cpu"])
        count = min(32, max(1, pixels // math.prod(cfg.data.shape)))
        body = cls(model, normalize, hardware, batch_size=2 ** int(math.log2(count)))
        shape, generator = (1, *cfg.data.shape, cfg.data.channels), torch.Generator().manual_seed(0)
        calls, output = body._run(torch.randint(256, shape, dtype=torch.uint8, generator=generator))
        if len(calls) != 1 or output is not calls[0][1] or calls[0][0].dim() != 2:
            return None
        body.width, body.digest = calls[0][0].shape[1], body._digest(calls[0][0])
        return body

    @property
    def head(self) -> nn.Module:
        return self.model.get_submodule(head_names(self.model)[0])

    def __call__(self, images: Tensor) -> Tensor:
        """For at most `batch_size` uint8 images."""
        padding = images.new_zeros(self.batch_size - len(images), *images.shape[1:])
        calls, _ = self._run(torch.cat([images, padding]))
        return calls[0][0][: len(images)].float().cpu()

    @torch.no_grad()
    def _run(self, images: Tensor) -> tuple[list[tuple[Tensor, Tensor]], object]:
        """The input and the output of each call of the head, and the model's output."""
        calls: list[tuple[Tensor, Tensor]] = []
        with (
            self.head.register_forward_hook(lambda _, given, out: calls.append((given[0], out))),
            evaluating(self.model),
            self.hardware.autocast(),
        ):
            return calls, self.model(self.normalize(images.to(self.hardware.device)))

    def _digest(self, features: Tensor) -> str:
        """The features of a fixed picture stand for the model's code, and for its normalisation."""
        about = self.hardware.describe()
        kernels = [about[key] for key in ("cpu", "gpu", "precision", "threads")], self.batch_size
        versions = __version__, torch.__version__, PIL.__version__
        digest, head = (
            hashlib.sha256(ascii((kernels, versions)).encode()),
            head_names(self.model)[0],
        )
        weights = [v for k, v in self.model.state_dict().items() if not k.startswith(f"{head}.")]
        for tensor in (features, *(each for each in weights if isinstance(each, Tensor))):
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

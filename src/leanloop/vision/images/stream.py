"""`data=stream`: samples from a function, which is the demo's unless `data.function` names one."""

from functools import partial

from leanloop.config.plugins import locate
from leanloop.config.schema import Config
from leanloop.config.unread import refuse_unread
from leanloop.data.generated import Stream, taking_rng
from leanloop.data.source import Data
from leanloop.system.errors import UserError
from leanloop.vision.images import demo
from leanloop.vision.images.framing import Framing


def open_stream(cfg: Config) -> Data:
    data = cfg.data
    if not data.num_classes:
        raise UserError("data=stream needs data.num_classes.")
    refuse_unread(cfg, ["data.root"], "data=stream")
    classes = [str(number) for number in range(data.num_classes)]
    if data.function != "demo":
        make = taking_rng(locate("data.function", data.function, "demo"))
    elif cfg.task.maker in ("multilabel", "regression"):
        raise UserError("The demo has one class for each sample. Set data.root or data.function.")
    elif data.num_classes == len(demo.CLASSES):
        framing = Framing(data.shape, channels=data.channels)
        make, classes = partial(demo.draw_sample, framing=framing), list(demo.CLASSES)
    else:
        raise UserError(
            f"The demo makes {len(demo.CLASSES)} classes. Set data.num_classes to that."
        )
    labels = data.num_classes if cfg.task.maker == "classification" else None
    lengths = {"train": data.train_samples, "val": data.val_samples}
    return Data({k: Stream(make, n, data.function, labels) for k, n in lengths.items()}, classes)

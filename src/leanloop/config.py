"""The type and allowed values of every setting. Defaults and their comments are in configs/.

A setting marked `Fixed` decides what a run learns and cannot change when it resumes. All the
others are free.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from leanloop.memory.sizes import MIB, parse_size

T = TypeVar("T")
FIXED = "fixed on resume"
Fixed = Annotated[T, FIXED]
Auto = Literal["auto"]
Activations = Literal["lean", "checkpoint", "standard"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

# These settings are paths, so they are quoted for Hydra and made absolute.
PATH_KEYS = (
    *("data.root", "data.labels", "data.cache_dir", "model.weights"),
    *("run_dir", "resume", "checkpoint"),
)


def _size(value: str | int) -> str | int:
    if value != "auto" and parse_size(value) < MIB:
        raise ValueError("give a unit, as in 8GiB")
    return value


def _false_is_off(value: object) -> object:
    return "off" if value is False else value  # as YAML reads a bare `off`


def _low_then_high(pair: list[float]) -> list[float]:
    if len(pair) != 2 or pair[0] >= pair[1]:
        raise ValueError("give [low,high], such as [0,4095]")
    return pair


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Scripts may edit what `load_config` returns, so it is a run's own copy that is frozen.
    _frozen: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen and name != "_frozen":
            raise AttributeError(f"A run's settings are frozen. Change {name} with cfg.replace().")
        super().__setattr__(name, value)


class DataConfig(Section):
    source: Fixed[str]
    root: str | None  # free, so that a moved folder resumes; its fingerprint must match
    labels: str | None
    image_size: Fixed[Count]
    storage: Literal["mmap", "numpy", "tensor", "list"]
    cache: Literal["none", "ram", "disk"]
    cache_dir: str | None
    repeat_to: Fixed[Count | None]
    val_fraction: Fixed[Fraction]
    split_seed: Fixed[Seed]
    value_range: Fixed[Annotated[list[float], AfterValidator(_low_then_high)] | None]
    on_error: Literal["skip", "fail"]
    max_skipped: Share
    function: Fixed[str]
    num_classes: Fixed[Annotated[int, Field(ge=2)]]
    train_samples: Fixed[Count]
    val_samples: Fixed[Count]
    options: Fixed[dict[str, Any]]


class LoaderConfig(Section):
    sampling: Fixed[Literal["epoch", "infinite"]]
    balanced: Fixed[bool]
    batch_size: Count  # free as long as the global batch stays the same
    num_workers: Auto | Annotated[int, Field(ge=0, le=64)]
    prefetch_factor: Count
    start_method: Literal["auto", "fork", "spawn", "forkserver"]
    pin_memory: Auto | bool
    timeout: Positive


class MemoryConfig(Section):
    preallocate: Literal["zeros", "empty", "none"]
    limit: Annotated[str | int, AfterValidator(_size)]
    fit: Annotated[Literal["safe", "all", "off"], BeforeValidator(_false_is_off)] = "safe"
    keep_freed: bool


class ModelConfig(Section):
    builder: Fixed[str]
    name: Fixed[str]
    pretrained: bool  # only a run's first start reads the initial weights
    weights: str | None
    freeze: Fixed[bool]
    activations: Literal[Auto, Activations]
    dropout: Fixed[Fraction]
    options: Fixed[dict[str, Any]]


class TaskConfig(Section):
    name: Fixed[str]
    label_smoothing: Fixed[Fraction]
    options: Fixed[dict[str, Any]]


class AugmentConfig(Section):
    crop_scale: Fixed[Annotated[float, Field(gt=0, le=1)]]
    flip: Fixed[Literal["none", "horizontal", "both"]]
    color_jitter: Fixed[Fraction]
    policy: Fixed[Literal["none", "trivial", "rand"]]
    mixup: Fixed[NonNegative]
    transforms: Fixed[list[dict[str, Any]]]
    eval_crop: Fixed[Annotated[float, Field(gt=0, le=1)]]


class OptimizerConfig(Section):
    name: Fixed[str]
    lr: Fixed[Positive]
    head_lr_factor: Fixed[Positive]
    weight_decay: Fixed[NonNegative]
    momentum: Fixed[Fraction]
    clip_norm: Fixed[Positive | None]
    options: Fixed[dict[str, Any]]


class ScheduleConfig(Section):
    name: Fixed[Literal["cosine", "linear", "constant"]]
    warmup: Fixed[Fraction]
    final_factor: Fixed[Share]


class TrainerConfig(Section):
    epochs: Count
    max_steps: Count | None
    eval_every: Count | None
    log_every: Count
    checkpoint_every: Count | None
    checkpoint_minutes: Positive
    stop_after: Count | None
    patience: Count | None
    ema: Fixed[Fraction | None]
    accumulate_steps: Count  # free as long as the global batch stays the same
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    threads: Auto | Count
    compile: bool
    tensorboard: bool
    report: bool


class EvaluateConfig(Section):
    split: Literal["auto", "train", "val", "test", "all"]


class PredictConfig(Section):
    save: Literal["none", "logits", "embeddings"]


class ExportConfig(Section):
    onnx: Auto | bool


class CompareConfig(Section):
    steps: Count
    loader_only: bool


class Config(Section):
    data: DataConfig
    loader: LoaderConfig
    memory: MemoryConfig
    model: ModelConfig
    task: TaskConfig
    augment: AugmentConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    trainer: TrainerConfig
    evaluate: EvaluateConfig
    predict: PredictConfig
    export: ExportConfig
    compare: CompareConfig
    seed: Fixed[Seed]
    run_dir: str | None
    resume: str | None
    checkpoint: str | None

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A frozen copy with changes such as {"loader.batch_size": 8}."""
        copy = self.model_copy(deep=True)
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            BaseModel.__setattr__(getattr(copy, section) if section else copy, name, value)
        copy._set_frozen(True)
        return copy

    @contextmanager
    def editable(self) -> Iterator[Self]:
        """A fork's source, builder and task may assign to the settings while they are built."""
        was_frozen = self._frozen
        self._set_frozen(False)
        try:
            yield self
        finally:
            self._set_frozen(was_frozen)

    def _set_frozen(self, frozen: bool) -> None:
        for part in (self, *(value for _, value in self if isinstance(value, Section))):
            part._frozen = frozen


def as_overrides(changes: Mapping[str, Any]) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in changes.items()]


def settings(section: Section, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Each setting's dotted key, its value, and whether it is fixed on resume."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value, FIXED in field.metadata

"""The type and allowed values of every setting. Defaults and their comments are in configs/.

A setting marked `Fixed` decides what a run learns and cannot change when it resumes. All the
others are free.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from leanloop.memory.sizes import checked_limit

T = TypeVar("T")
FIXED = "fixed on resume"
Fixed = Annotated[T, FIXED]
Auto = Literal["auto"]
Activations = Literal["lean", "checkpoint", "standard"]
TaskKind = Literal["classification", "multilabel", "regression"]
Split = Literal["train", "val", "test"]
# What leanloop settles or asks about. Naming a rule in `data.as_is` turns it off.
Rule = Literal[
    "copies",
    "held_out",
    "inner_splits",
    "split_flags",
    "subfolders",
    "masks",
    "labels",
    "other_tables",
    "first_rows",
    "missing_files",
    "joined_labels",
    "numbers",
    "unknown_labels",
    "spelling",
    "long_rows",
    "encoding",
    "value_range",
    "stacks",
    "changed_files",
    "changed_secrets",
    "unread_settings",
]
Heading = str | int  # of a table's column, or its number from 1
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Target = dict[str, Any]  # a `_target_` with its arguments
GIVEN = "given in Python"  # the `_target_` of a part that leanloop.train got as an object

# These settings are paths, so they are quoted for Hydra and made absolute.
PATH_KEYS = (
    *("data.root", "data.labels", "data.cache_dir", "model.weights"),
    *("run_dir", "resume", "checkpoint"),
)
# The setting that advice names in place of each of the library's arguments.
TERMS = {
    **{name: f"loader.{name}" for name in ("num_workers", "prefetch_factor", "pin_memory")},
    "timeout": "loader.timeout",
    "multiprocessing_context": "loader.start_method",
    "memory_limit": "memory.limit",
    "probe": "memory.probe",
    "limit": "memory.limit",
    "best_metric": "task.metric",
    "higher_is_better": "task.higher_is_better",
    "True": "true",
    "False": "false",
    "storage": "data.storage",
    "the device": "trainer.device",
    "set_per_process_memory_fraction": "memory.device_limit",
    "cache the samples": "set data.cache=ram or data.cache=disk",
}

Size = Annotated[str | int, AfterValidator(checked_limit)]


def _false_is_off(value: object) -> object:
    return "off" if value is False else value  # as YAML reads a bare `off`


def _low_then_high(pair: list[float]) -> list[float]:
    if len(pair) != 2 or pair[0] >= pair[1]:
        raise ValueError("give [low,high], such as [0,4095]")
    return pair


def _height_and_width(pair: list[int]) -> list[int]:
    if len(pair) != 2:
        raise ValueError("give one number, or [height,width]")
    return pair


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"it is no regular expression ({error})") from None


def _codec(name: str) -> str:
    try:
        "a".encode("utf-8" if name == "auto" else name)
    except LookupError:
        raise ValueError("give auto, or a codec such as utf-8, cp1252 or shift_jis") from None
    return name


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Scripts may edit what `load_config` returns, so it is a run's own copy that is frozen.
    _frozen: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen and not name.startswith("_"):
            raise AttributeError(f"A run's settings are frozen. Change {name} with cfg.replace().")
        super().__setattr__(name, value)


class Pluggable(Section):
    """A section that may name a `_target_`. Keys that are no settings are then its arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    target: Fixed[str | None] = Field(alias="_target_")
    options: Fixed[dict[str, Any]]

    @property
    def arguments(self) -> dict[str, Any]:
        return (self.model_extra or {}) | self.options

    @property
    def spec(self) -> Target:
        return {"_target_": self.target, **self.arguments}

    def with_arguments(self, arguments: dict[str, Any]) -> Self:
        """A copy that has these and no others."""
        copy = self.model_copy(update={"options": arguments})
        copy.__pydantic_extra__ = {}
        return copy

    @model_validator(mode="after")
    def _refuse_typos(self) -> Self:
        if self.model_extra and not self.target:
            raise PydanticCustomError("typo", "{key}", {"key": next(iter(self.model_extra))})
        return self


class DataConfig(Section):
    source: Fixed[str]
    datasets: Fixed[dict[Split, Target | None]]
    fields: Fixed[list[str | int] | None]
    root: str | None  # free, so that a moved folder resumes; its fingerprint must match
    # These decide the labels and the split, so the fingerprint covers them too.
    labels: str | list[str] | dict[Split, str] | Literal[False] | None
    file_column: Heading | None
    label_column: Heading | list[Heading] | None
    split_column: Heading | Literal[False] | None
    group_column: Heading | Literal[False] | None
    label_separator: Annotated[str, Field(min_length=1)] | None
    label_pattern: Annotated[str, AfterValidator(_pattern)] | None
    na_values: list[str | int | float] | None
    merge_lookalikes: bool | None
    exclude: list[str]
    exact_names: bool
    encoding: Annotated[str, AfterValidator(_codec)]
    as_is: list[Rule]
    image_size: Fixed[Count | Annotated[list[Count], AfterValidator(_height_and_width)]]
    resize_arrays: Fixed[bool]
    channels: Fixed[Literal[3, 1]]
    storage: Literal["mmap", "numpy", "tensor", "list"]
    cache: Literal["none", "ram", "disk"]
    cache_dir: str | None
    repeat_to: Fixed[Count | None]
    val_fraction: Fixed[Fraction]
    split_seed: Fixed[Seed]
    folds: Fixed[Annotated[int, Field(ge=2)] | None]
    fold: Fixed[Annotated[int, Field(ge=0)]]
    value_range: Fixed[Annotated[list[float], AfterValidator(_low_then_high)] | None]
    as_displayed: Fixed[bool]
    on_error: Literal["skip", "fail"]
    max_skipped: Share
    function: Fixed[str]
    num_classes: Fixed[Count | None]
    train_samples: Fixed[Count]
    val_samples: Fixed[Count]
    options: Fixed[dict[str, Any]]

    @property
    def shape(self) -> tuple[int, int]:
        """`image_size` as height and width."""
        size = self.image_size
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    @property
    def tables(self) -> list[tuple[str, str]]:
        """Each path in `labels`, after its split if that is given."""
        if isinstance(self.labels, dict):
            return list(self.labels.items())
        return [("", path) for path in _as_list(self.labels or None)]

    @property
    def label_columns(self) -> list[Heading]:
        return _as_list(self.label_column)

    @field_validator("fold")
    @classmethod
    def _is_one_of_the_folds(cls, fold: int, known: ValidationInfo) -> int:
        if fold >= ((folds := known.data.get("folds")) or 1):
            raise ValueError(
                f"folds count from 0 to {folds - 1}" if folds else "set data.folds too"
            )
        return fold


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class LoaderConfig(Section):
    sampling: Fixed[Literal["epoch", "infinite"]]
    balanced: Fixed[bool]
    batch_size: Count  # free as long as the global batch stays the same
    max_eval_batch_size: Count | None
    num_workers: Auto | Annotated[int, Field(ge=0, le=64)]
    prefetch_factor: Count
    start_method: Literal["auto", "fork", "spawn", "forkserver"]
    pin_memory: Auto | bool
    timeout: Positive


class MemoryConfig(Section):
    preallocate: Literal["zeros", "empty", "none"]
    limit: Size
    device_limit: Size
    fit: Annotated[Literal["safe", "all", "off"], BeforeValidator(_false_is_off)]
    keep_freed: Auto | bool
    probe: bool


class ModelConfig(Pluggable):
    builder: Fixed[str]
    name: Fixed[str]
    pretrained: bool | None  # only a run's first start reads the initial weights
    weights: str | None
    freeze: Fixed[bool]
    cache_features: Fixed[bool]
    activations: Literal[Auto, Activations]
    channels_last: Auto | bool
    dropout: Fixed[Fraction | None]

    @property
    def maker(self) -> str:
        """What builds the model: the `_target_`, or else the builder."""
        return self.target or self.builder


class TaskConfig(Pluggable):
    name: Fixed[str]
    label_smoothing: Fixed[Fraction | None]
    metric: Fixed[str]
    higher_is_better: Fixed[Auto | bool]
    class_weights: Fixed[Literal["balanced"] | list[NonNegative] | None]

    @property
    def maker(self) -> str:
        return self.target or self.name


class AugmentConfig(Section):
    resize: Fixed[Literal["crop", "squash", "pad", "stretch"]]
    crop_scale: Fixed[Annotated[float, Field(gt=0, le=1)]]
    flip: Fixed[Literal["none", "horizontal", "both"]]
    color_jitter: Fixed[Fraction]
    policy: Fixed[Literal["none", "trivial", "rand"]]
    mixup: Fixed[NonNegative]
    transforms: Fixed[list[dict[str, Any]]]
    eval_crop: Fixed[Annotated[float, Field(gt=0, le=1)]]
    eval_draft: Fixed[bool]
    interpolation: Fixed[Literal["bilinear", "bicubic"]]


class OptimizerConfig(Pluggable):
    name: Fixed[str]
    lr: Fixed[Auto | Positive | None]
    head_lr_factor: Fixed[Positive]
    layer_decay: Fixed[Annotated[float, Field(gt=0, le=1)]]
    weight_decay: Fixed[NonNegative | None]
    decay_norms_and_biases: Fixed[bool]
    momentum: Fixed[Fraction | None]
    clip_norm: Fixed[Positive | None]


class ScheduleConfig(Pluggable):
    name: Fixed[Literal["cosine", "linear", "constant"]]
    warmup: Fixed[Fraction]
    final_factor: Fixed[Share]
    interval: Fixed[Literal["auto", "step", "epoch"]]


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
    deterministic: bool
    threads: Auto | Count
    compile: bool
    report: bool


class EvaluateConfig(Section):
    split: Literal["auto", "train", "val", "test", "all"]


class PredictConfig(Section):
    save: Literal["none", "logits", "embeddings"]
    transform: str | Target | None


class ExportConfig(Section):
    onnx: Auto | bool


class CompareConfig(Section):
    steps: Count
    loader_only: bool


class OwnGroup(dict[str, Any]):
    """A top-level group that a user has added. As in Hydra, a key is also an attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return _with_attributes(self[name])


def _with_attributes(value: Any) -> Any:
    return OwnGroup(value) if type(value) is dict else value


@dataclass(frozen=True)
class Origin:
    """How settings came about. It is shared by their copies, and does not make them unequal."""

    composed: Any = field(default=None, compare=False)  # by Hydra, with its own `hydra` node
    from_demo: tuple[str, ...] = field(default=(), compare=False)  # keys with the demo's values
    from_model: dict[str, Any] = field(default_factory=dict, compare=False)  # what timm decided
    given: dict[str, Any] = field(default_factory=dict, compare=False)  # by setting; see `GIVEN`
    references: dict[str, Any] = field(default_factory=dict, compare=False)  # see references.py

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a spawned worker needs no copy of the model


class Config(Section):
    model_config = ConfigDict(extra="allow")  # for users' own keys and groups
    _origin: Origin = Origin()

    data: DataConfig
    loader: LoaderConfig
    memory: MemoryConfig
    model: ModelConfig
    task: TaskConfig
    augment: AugmentConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    trainer: TrainerConfig
    logger: dict[str, Any]
    evaluate: EvaluateConfig
    predict: PredictConfig
    export: ExportConfig
    compare: CompareConfig
    seed: Fixed[Seed]
    run_dir: str | None
    resume: str | None
    checkpoint: str | None
    format_version: Literal[2]

    @property
    def origin(self) -> Origin:
        return self._origin

    def model_post_init(self, context: object) -> None:
        if own := self.model_extra:
            own.update({name: _with_attributes(value) for name, value in own.items()})

    def as_dict(self) -> dict[str, Any]:
        """Plain dicts and lists."""
        return self.model_dump(warnings=False)

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A frozen copy with changes such as {"loader.batch_size": 8}."""
        copy = self.model_copy(deep=True)
        for key, value in changes.items():
            BaseModel.__setattr__(*copy._find(key), value)
        parts: list[Section] = [copy, *(value for _, value in copy if isinstance(value, Section))]
        for part in parts:
            part._frozen = True
        return copy

    def without_weights(self) -> Self:
        """For a model whose initial weights are about to be replaced, or do not matter."""
        pretrained = None if self.model.pretrained is None else False  # None is left to a target
        return self.replace({"model.pretrained": pretrained, "model.weights": None})

    def value_of(self, key: str) -> Any:
        return getattr(*self._find(key))

    def is_set(self, key: str) -> bool:
        """Whether an override, a config file or an assignment gave it, and not just the default."""
        owner, name = self._find(key)
        return name in owner.model_fields_set

    def mark_as_unset(self, keys: Iterable[str]) -> None:
        for owner, name in map(self._find, keys):
            owner.model_fields_set.discard(name)

    def _find(self, key: str) -> tuple[BaseModel, str]:
        section, _, name = key.rpartition(".")
        return getattr(self, section) if section else self, name.replace("_target_", "target")


def settings(section: Section, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Each of leanloop's settings: its dotted key, its value, and whether it is fixed on resume."""
    for name, about in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from settings(value, f"{prefix}{name}.")
        else:
            yield prefix + (about.alias or name), value, FIXED in about.metadata

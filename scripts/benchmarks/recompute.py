"""model.activations=checkpoint on a model other than DenseNet: ResNet-50 at 224 px in fp32."""

import statistics

from benchmarks.harness import MIB, Options, in_turn, ratio
from benchmarks.model import step

CONTENDERS = ["resnet50", "resnet50 recomputed"]


def run(options: Options) -> None:
    small, large = (
        in_turn(options.rounds, step, CONTENDERS, batch, "fp32", False) for batch in (8, 24)
    )
    standard, ours = (
        [(b.peak - a.peak) / 16 / MIB for a, b in zip(small[name], large[name], strict=True)]
        for name in CONTENDERS
    )
    seconds = ([result.seconds for result in large[name]] for name in CONTENDERS)
    print(
        f"Peak for each extra image, batch 8 to 24: {statistics.median(ours):.1f} MiB against "
        f"{statistics.median(standard):.1f}, {ratio(ours, standard)}; speed {ratio(*seconds)}"
    )

"""trainer.compile=true against the lean block."""

from benchmarks.harness import MIB, Options, in_turn, ratio
from benchmarks.model import Step, step


def contend(contender: str) -> Step:
    return step(contender, 16, "auto", keep_freed=False)


def run(options: Options) -> None:
    lean, compiled = in_turn(options.rounds, contend, ["lean", "compiled"]).values()
    print(
        f"Compiled over lean, DenseNet-121, batch 16: "
        f"speed {ratio([s.seconds for s in lean], [s.seconds for s in compiled])}, "
        f"memory {ratio([s.peak for s in compiled], [s.peak for s in lean])} "
        f"({compiled[0].peak / MIB:,.0f} MiB); first step {compiled[0].first_seconds:.0f} s"
    )

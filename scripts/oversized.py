"""Work that is too large for its limit, under a watchdog: make oversized

None may be killed. Each seeded training run finishes, or exits 3 with advice that then finishes.
Each of the cases in overloads.py finishes, or stops and says why.
"""

import argparse
import random
import re
import sys
import tempfile
from pathlib import Path

import overloads
from observer import MIB, Watched, large_photos, leaking, watched

SMALL = "model=densenet_small"
MODELS = (
    *("model=densenet121", "model=densenet121 model.activations=standard"),
    *(
        f"model=timm model.name={name}"
        for name in ("resnet18", "resnet34", "mobilenetv3_small_100")
    ),
    *(f"model=timm model.name={name}" for name in ("efficientnet_b0", "vit_tiny_patch16_224")),
)
COMMON = "trainer.device=cpu model.pretrained=false data.val_fraction=0.03"


def oversized(seed: int, scratch: Path) -> tuple[str, int]:
    """Settings that need more than the limit, and the limit in MiB. The seeds cycle the causes."""
    pick = random.Random(seed).choice
    workers = f"loader.num_workers={pick((1, 2, 4, 8))}"
    if seed % 6 == 0:
        settings = f"{SMALL} {pick(('data.image_size=128', 'data.image_size=160'))} {workers} "
        settings += f"loader.batch_size={pick((384, 512))} trainer.max_steps=2"
        return settings, pick((800, 1000, 1200))
    if seed % 6 == 1:
        settings = f"{pick(MODELS)} data.image_size={pick((128, 160))} {workers} "
        settings += f"loader.batch_size={pick((96, 128))} trainer.max_steps=2"
        return settings, pick((900, 1000, 1100))
    if seed % 6 == 2:
        method, count = pick((("spawn", 4), ("spawn", 8), ("forkserver", 16), ("fork", 48)))
        settings = f"{SMALL} loader.start_method={method} loader.num_workers={count}"
        return f"{settings} trainer.max_steps=200", pick((800, 900, 1000)) - 200 * (count > 16)
    if seed % 6 == 3:
        held = pick((
            f"data.cache=ram data.image_size=320 memory.preallocate={pick(('zeros', 'empty'))}",
            "data.cache=ram data.image_size=256 data.storage=list data.repeat_to=1000000",
            "data.storage=list data.repeat_to=2500000 data.image_size=128",
        ))  # fmt: skip
        return f"{SMALL} {held} {workers} loader.batch_size=8 trainer.max_steps=20", pick(
            (650, 750)
        )
    if seed % 6 == 4:
        root = large_photos(scratch / "photos", 32, pick((5000, 6000, 7000)))
        settings = f"{SMALL} data.root={root} data.image_size=64 loader.batch_size=4 "
        settings += f"loader.num_workers={pick((6, 8))} trainer.max_steps=8"
        return settings, pick((700, 800, 900))
    settings = f"{SMALL} {leaking(pick((0.25, 0.5, 1)))} {workers} loader.batch_size=32"
    return f"{settings} trainer.max_steps=120", pick((650, 700, 800))


def trial(settings: str, limit: int, fit: str, scratch: Path) -> list[Watched]:
    """The run, and after an exit with advice, the run with that advice."""
    words = [*settings.split(), *COMMON.split(), f"memory.fit={fit}"]
    words.append(f"data.cache_dir={scratch / 'cache'}")
    runs = [watched("train", words, scratch / "run", limit)]
    if runs[0].status == 3 and runs[0].advice:
        runs.append(watched("train", words + runs[0].advice, scratch / "advised", limit))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", choices=("safe", "all", "off"), default="all")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(30))
    parser.add_argument("--cases", nargs="*", choices=overloads.CASES, default=overloads.CASES)
    options = parser.parse_args()
    unaided = finished = 0
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            settings, limit = oversized(seed, Path(scratch))
            runs = trial(settings, limit, options.fit, Path(scratch))
            print(f"{seed}: {settings} memory.limit={limit}MiB")
            for run in runs:
                print(f"    {describe(run)}", flush=True)
            if runs[-1].status != 0:
                print(runs[-1].output)
        unaided += runs[0].status == 0
        finished += runs[-1].status == 0
    print(f"{finished} of {len(options.seeds)} finished, {unaided} of them unaided.")
    right = sum(map(ends_rightly, options.cases))
    print(f"{right} of {len(options.cases)} cases ended as they should.")
    sys.exit(finished < len(options.seeds) or right < len(options.cases))


def ends_rightly(name: str) -> bool:
    case = overloads.CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        run = overloads.attempt(case, Path(scratch))
    ending = "KILLED" if run.status is None else f"exit {run.status}"
    print(f"{name}: {ending}, peak {run.peak / MIB:,.0f} MiB", flush=True)
    if not (is_right := run.status == case.status and bool(re.search(case.said, run.output))):
        print(run.output)
    return is_right


def describe(run: Watched) -> str:
    if run.status is None:
        return f"KILLED at {run.peak / MIB:,.0f} MiB"
    summary = run.summary
    return (
        f"exit {run.status}, peak {run.peak / MIB:,.0f} MiB, logged "
        f"{summary['peak_bytes'] / run.peak - 1:+.1%}, sampling "
        f"{summary['sampling_seconds'] / summary['seconds']:.1%} of {summary['seconds']:.0f} s: "
        f"{' '.join(run.advice or summary['fitted'])}"
    )


if __name__ == "__main__":
    main()

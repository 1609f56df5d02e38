"""python train.py data.root=photos loader.num_workers=4

Settings are in configs/config.yaml. The run is set up in src/leanloop/training/run.py, and the
loop is in src/leanloop/training/loop.py.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))  # this clone, installed or not

from leanloop.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

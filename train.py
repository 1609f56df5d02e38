"""python train.py data.root=photos loader.num_workers=4

Settings are in configs/config.yaml. The set-up, the loop and the training step are all in
src/leanloop/recipe/loop.py.
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "src"))  # this clone, installed or not

from leanloop import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], project=HERE))

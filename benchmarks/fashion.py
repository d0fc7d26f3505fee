"""Fashion-MNIST, from the folder that FASHION_MNIST names, or else from Debian's dataset-fashion-mnist."""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TRAIN, TEST = FOLDER / "train-images-idx3-ubyte.gz", FOLDER / "t10k-images-idx3-ubyte.gz"
LOADER = Path(__file__).parents[1] / "examples" / "fashion" / "data.py"
DATA = {"loader": f"{LOADER}:load", "shape": [1, 28, 28], "classes": 10, "range": [-1, 3]}

"""Writes scikit-learn's handwritten digits as Parquet: python examples/digits/prepare.py DIRECTORY

The data is the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits

output_directory = Path(sys.argv[1], "digits")
output_directory.mkdir(parents=True, exist_ok=True)
images, labels = load_digits(return_X_y=True)
pixels = pa.FixedSizeListArray.from_arrays((images / 16).astype(np.float32).ravel(), 64)
table = pa.table({"pixels": pixels, "label": labels})
for index, start in enumerate(range(0, len(table), 600)):
    pq.write_table(table.slice(start, 600), output_directory / f"part-{index}.parquet")

# The rows of a sparse matrix with a billion columns. Row 1 is empty.
nodes:
- from_sparse:
    indices: {shape: [3, 2], ints: [0, 5, 2, 17, 2, 999999999]}
    values: {dtype: float32, floats: [0.5, 1.5, 2.5]}
    dense_shape: [3, 1000000000]

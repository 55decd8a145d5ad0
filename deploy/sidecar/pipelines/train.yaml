# Served as the dataset "train". Replace it with your own spec files.
nodes:
- range: {stop: 100000}
- shuffle: {seed: 7}
- batch: {size: 100}

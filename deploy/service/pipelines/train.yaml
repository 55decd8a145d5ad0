# Served as the dataset "train". Put your own pipelines in its place.
nodes:
- range: {stop: 100000}
- shuffle: {seed: 7}
- batch: {size: 100}

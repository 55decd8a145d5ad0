# A million numbers, in a new order in each epoch.
nodes:
- range: {stop: 1000000}
- shuffle: {seed: 7}
- batch: {size: 8}

"""Opens streams of stored datasets, and produces their frames."""

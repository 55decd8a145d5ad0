"""Resources that all streams share: threads, memory, caches and metrics."""

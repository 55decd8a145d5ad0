"""--workers: a supervisor accepts all connections, and worker processes serve the calls."""

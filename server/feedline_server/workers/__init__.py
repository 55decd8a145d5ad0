"""Executors that run stages outside the server's process: in local workers, or on a Ray cluster."""

"""Connections, calls, retries and shared memory."""

"""The transports that deliver frames to a client."""

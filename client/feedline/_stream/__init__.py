"""The state of a stream: receiving frames and tracking the position."""

"""User-defined functions: loading them, pinning their source, and calling them on blocks."""

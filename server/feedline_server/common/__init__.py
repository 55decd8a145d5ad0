"""Settings, logging, digests and validation, which every other layer may use."""

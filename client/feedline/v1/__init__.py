"""Messages generated from protos/feedline/v1 by `make protos`."""

"""The pipeline builder, with one module for each family of operators. The server validates and runs the specs."""

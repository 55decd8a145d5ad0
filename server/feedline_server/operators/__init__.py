"""Nodes that read other nodes, one for each module or package. The planner discovers every class that sets `kind`."""

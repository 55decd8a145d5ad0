"""Continues a stream on another version of its dataset.

A migration never restarts a node. It changes the rows of a mix or a source from the first row on which no delivered
row depends, so the nodes downstream keep their row indices, their cursor states, and the rows that they were holding.
`migrator` finds those rows and records them in a NodeHistory. `rebuild` turns a plan and a history into the plan that
the stream executes, which can produce every row of the epoch.
"""

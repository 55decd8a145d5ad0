"""Run-time state that a frozen node may hold."""


class Memo[T]:
    """A value that is computed at run time and shared by all streams and copies of a node.

    It must be a function of the plan, so that a lost or concurrent write changes no row.
    """

    __slots__ = ("value",)

    def __init__(self, value: T | None = None) -> None:
        self.value = value

"""Keeps the rows of a fingerprint fixed where store formats 1 and 2 read the same input differently.

Format 1 treated some valid input as corrupt, and `on_error="skip"` dropped it. A source reads such input only if it has
a pin for that feature. The pin changes its fingerprint, so a state from format 1 cannot resume on different rows.
"""

from feedline.errors import DataLossError, FeedlineError, InvalidArgumentError
from feedline_server.plan.context import PlanContext
from feedline_server.store.migrations.text import FORMAT_1_PIN


class ReadPolicy:
    def __init__(self, plan_context: PlanContext, skips_errors: bool) -> None:
        self._plan_context, self.skips_errors = plan_context, skips_errors
        self.is_format_1 = self.is_pinned(FORMAT_1_PIN)

    def pin_feature(self, feature: str) -> None:
        """Records, at creation, that the files contain `feature`."""
        self._plan_context.get_or_pin(feature, lambda: b"1")

    def is_pinned(self, feature: str) -> bool:
        return feature in self._plan_context.pins.inferred

    def accepts_file(self, feature: str, path: str) -> bool:
        """Whether to read a file with `feature`. If not, the caller treats it as corrupt, as format 1 did."""
        if not self.skips_errors or self.is_pinned(feature):
            return True
        if self.is_format_1:
            return False
        raise InvalidArgumentError(
            f"{path} has {feature}, which is unsupported with on_error='skip' unless it is seen at creation, in the "
            "first files; read this file in a source of its own, or without on_error='skip'"
        )

    def create_unsupported_error(self, message: str) -> FeedlineError:
        """Returns the error for valid input that cannot be read. Format 1 skipped such input."""
        return DataLossError(message) if self.is_format_1 and self.skips_errors else InvalidArgumentError(message)

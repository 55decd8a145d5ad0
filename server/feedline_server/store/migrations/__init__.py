"""Migrations of stored plans. Each writes an earlier format's defaults into the spec as explicit options."""

from feedline.errors import FailedPreconditionError
from feedline.v1.store_pb2 import StoredPlan
from feedline_server.store.migrations import bigtable, media, pipelines, tables, text

PLAN_FORMAT = 2


def migrate_plan(plan: StoredPlan) -> StoredPlan:
    """Rewrites `plan` in place so that it gives its original rows, and returns it. Its `format` is left as stored."""
    if plan.format > PLAN_FORMAT:
        raise FailedPreconditionError(
            f"the dataset was stored in format {plan.format}, but this server reads formats up to {PLAN_FORMAT}; "
            "upgrade the server"
        )
    if plan.format < 2:
        for module in (text, tables, media, pipelines, bigtable):
            module.migrate_format_1(plan)
    return plan

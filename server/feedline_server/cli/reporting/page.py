"""Renders the page's template. The page has no script and loads nothing, and all user data is escaped."""

from datetime import UTC, datetime

import jinja2
from google.protobuf import text_format

from feedline._wire.info import DatasetInfo
from feedline_server.cli.number_format import format_byte_count, format_count, format_duration
from feedline_server.cli.profiling.advice import find_bottleneck
from feedline_server.cli.profiling.profile import Profile
from feedline_server.cli.reporting import graph
from feedline_server.cli.reporting.histograms import summarize_column
from feedline_server.cli.reporting.row_table import build_table, format_value
from feedline_server.cli.reporting.sample import Sample
from feedline_server.common.terminal import escape_control_characters

#: These nodes have data in their specs, which may be long.
_INLINE_DATA_KINDS = ("from_arrays", "from_sparse")


def render_page(profile: Profile, sample: Sample) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": format_count,
        "size": format_byte_count,
        "duration": format_duration,
    }
    environment.filters |= {
        "text": escape_control_characters,
        "value": format_value,
        "commas": "{:,}".format,
        "percent": "{:.1%}".format,
    }
    fractions, framing_fraction = profile.compute_fractions()
    return environment.get_template("page.html").render(
        profile=profile,
        info=profile.info,
        bottleneck=find_bottleneck(profile),
        fractions=fractions,
        framing_fraction=framing_fraction,
        ranking=sorted(range(len(fractions)), key=lambda index: -fractions[index]),
        arguments=_format_node_arguments(profile.info),
        layout=graph.compute_layout([node.inputs for node in profile.nodes]),
        box=(graph.BOX_WIDTH, graph.BOX_HEIGHT),
        sample=sample,
        table=build_table(profile.info, sample),
        summaries={
            name: summarize_column(rows, sample.schema[name], sample.get_row_shape(name))
            for name, rows in sample.columns.items()
        },
        now=datetime.now(UTC),
    )


def _format_node_arguments(info: DatasetInfo) -> dict[int, str]:
    """Returns each node's arguments by node index. It is empty if the spec was too large to be sent."""
    kinds = [(node, node.WhichOneof("op") or "") for node in (info.spec.nodes if info.spec else ())]
    return {
        index: text_format.MessageToString(getattr(node, kind), as_one_line=True, use_short_repeated_primitives=True)
        for index, (node, kind) in enumerate(kinds)
        if kind not in _INLINE_DATA_KINDS
    }

"""feedline profile"""

import dataclasses
from typing import Annotated, Any

from feedline import Client
from feedline_server.cli.number_format import format_byte_count, format_count, format_duration
from feedline_server.cli.options import (
    DatasetNameArgument,
    EpochOption,
    JsonOption,
    SecondsOption,
    VersionOption,
    create_option,
    with_client,
)
from feedline_server.cli.output import print_json, print_table
from feedline_server.cli.profiling.advice import Bottleneck, find_bottleneck
from feedline_server.cli.profiling.profile import Profile, run_profile
from feedline_server.cli.profiling.trial import Trial
from feedline_server.cli.progress import ProgressDisplay
from feedline_server.common.terminal import escape_control_characters

_BAR_WIDTH = 20


@with_client
def profile(
    client: Client,
    name: DatasetNameArgument,
    seconds: SecondsOption = 10,
    limit: Annotated[int | None, create_option("limit", "Stop after this many elements.", min=1, max=2**63)] = None,
    epoch: EpochOption = 0,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Read a dataset at full speed, and show each node's cost and the bottleneck. It commits nothing."""
    with ProgressDisplay() as display:
        trial = Trial(client, client.describe(name, version=version), seconds, epoch, limit)
        result = run_profile(client, trial, display.show_trial)
    bottleneck = find_bottleneck(result)
    if as_json:
        print_json(_to_json(result, bottleneck))
    else:
        _print_profile(result, bottleneck)


def _print_profile(profile: Profile, bottleneck: Bottleneck) -> None:
    info, (fractions, framing_fraction) = profile.info, profile.compute_fractions()
    rates = [f"{format_count(profile.compute_rate(profile.element_count))} elements"]
    rates += [f"{format_count(profile.compute_rate(profile.row_count))} rows"] * bool(info.batch_size)
    print(escape_control_characters(f"{info.name}, version {info.version}. {profile.format_summary()}"))
    print(f"Per second: {', '.join(rates)}, {format_byte_count(profile.compute_rate(profile.byte_count))}.")
    phases = [f"{fraction:.0%} {phase}" for phase, fraction in profile.compute_phase_fractions().items()]
    print(f"Stream time: {', '.join(phases)}.\n")

    def format_cost(fraction: float, seconds: float) -> tuple[str, str, str]:
        return f"{fraction:.1%}", "█" * round(_BAR_WIDTH * fraction), format_duration(seconds)

    rows = [
        (
            index,
            f"{node.kind} {profile.get_user_id(index)}".strip(),
            _format_inputs(node.inputs),
            *format_cost(fraction, node.seconds),
            f"{node.rows:,}",
            format_byte_count(node.bytes),
            format_duration(node.seconds / node.rows) if node.rows else "",
            f"{node.skipped:,} corrupt skipped" if node.skipped else "",
        )
        for index, (node, fraction) in enumerate(zip(profile.nodes, fractions, strict=True))
    ]
    framing_cost = format_cost(framing_fraction, profile.stream.framing_seconds)
    framing_row = "", "(framing)", len(rows) - 1, *framing_cost, "", "", "", ""
    header = "#", "NODE", "INPUTS", "SHARE", "", "SELF TIME", "ROWS", "BYTES", "PER ROW", ""
    print_table(header, [*rows, framing_row], right_aligned={"#", "SHARE", "SELF TIME", "ROWS", "BYTES", "PER ROW"})
    print(f"\nBottleneck: {escape_control_characters(bottleneck.finding)}\nWhat to try:")
    for advice in bottleneck.advice:
        print(escape_control_characters(f"  - {advice}"))


def _format_inputs(indices: tuple[int, ...]) -> str:
    return f"{len(indices)} nodes" if len(indices) > 6 else " ".join(map(str, indices))


def _to_json(profile: Profile, bottleneck: Bottleneck) -> dict[str, Any]:
    fractions, framing_fraction = profile.compute_fractions()
    amounts = {"elements": profile.element_count, "rows": profile.row_count, "bytes": profile.byte_count}
    return {
        "name": profile.info.name,
        "version": profile.info.version,
        "transport": profile.transport,
        "complete": profile.is_complete,
        "seconds": profile.seconds,
        **amounts,
        **{f"{name}_per_second": profile.compute_rate(amount) for name, amount in amounts.items()},
        "stream": dataclasses.asdict(profile.stream.total),
        "client_cpu_seconds": profile.cpu_seconds,
        "nodes": [vars(node) | {"share": fraction} for node, fraction in zip(profile.nodes, fractions, strict=True)],
        "framing": {"seconds": profile.stream.framing_seconds, "share": framing_fraction},
        "bottleneck": vars(bottleneck),
    }

"""Times Feedline and its peers on the same workloads, in one run: `make bench`, or `make bench ARGS="tokens"`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

from contestants import CONTESTANTS, import_contestant
from harness import BENCHMARK_DIRECTORY, DATA_DIRECTORY, Workload, load_workloads

PEERS_PYTHON = os.environ.get("PEERS_PYTHON", str(BENCHMARK_DIRECTORY.parent / ".venv-peers/bin/python"))
SUBPROCESS_VARIABLES = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "CUDA_VISIBLE_DEVICES": "",
    "NO_GCE_CHECK": "true",
    "GRPC_VERBOSITY": "NONE",
}


class Configuration(NamedTuple):
    contestant: str
    setting: str
    variant: str

    @property
    def is_peer(self) -> bool:
        return CONTESTANTS[self.contestant].is_peer

    @property
    def is_ceiling(self) -> bool:
        return self.setting.startswith("ceiling")

    @property
    def group(self) -> tuple[str, str]:
        """Only the fastest configuration of a peer's group is reported.

        Each ceiling is a separate group, whose settings are named after a comma.
        """
        return self.contestant, self.setting.partition(",")[0] if self.is_ceiling else ""


def run_script(*arguments: str, in_peers_environment: bool) -> dict[str, float]:
    """Runs a script in a new process, and returns the JSON on the last line of its output."""
    command = [PEERS_PYTHON if in_peers_environment else sys.executable, *arguments]
    environment = os.environ | SUBPROCESS_VARIABLES
    result = subprocess.run(
        command, cwd=BENCHMARK_DIRECTORY, env=environment, capture_output=True, text=True, timeout=900
    )
    if result.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def compare_contestants(workload: Workload, contestants: list[str], repeat_count: int, search: bool) -> None:
    """Prints the median figures of each contestant. Runs are interleaved, so that drift affects all of them equally."""
    results = defaultdict(list)
    configurations = [
        Configuration(name, setting, variant)
        for name in contestants
        for setting in workload.builders.get(CONTESTANTS[name].framework, ())
        for variant in CONTESTANTS[name].variants
        if search or workload.best_settings.get(name, (setting, variant)) == (setting, variant)
    ]
    for _ in range(repeat_count):
        for config in configurations:
            in_peers_environment = CONTESTANTS[config.contestant].in_peers_environment
            results[config].append(
                run_script(__file__, "--one", workload.name, *config, in_peers_environment=in_peers_environment)
            )
        by_rate = sorted(configurations, key=lambda config: results[config][0]["rate"])
        fastest = {config.group: config for config in by_rate}
        configurations = [config for config in configurations if not config.is_peer or fastest[config.group] == config]

    medians = {
        config: {key: statistics.median(result[key] for result in results[config]) for key in results[config][0]}
        for config in configurations
    }
    feedline_rates = [median["rate"] for config, median in medians.items() if not config.is_peer]
    for config, median in medians.items():
        name, setting, variant = config
        ratios = [f"{rate / median['rate']:.2f}x" for rate in feedline_rates if config.is_peer]
        has_target = name in workload.target_ratios and not config.is_ceiling
        target = f" (target {workload.target_ratios[name]}x)" if has_target else ""
        title = f"{CONTESTANTS[name].title} ({', '.join(filter(None, (setting, variant)))})".removesuffix(" ()")
        print(
            f"| {workload.name} | {title} | {median['rate']:,.0f} | {median['cpu_us_per_batch']:,.1f} "
            f"| {' / '.join(ratios)}{target} |",
            flush=True,
        )


def main() -> None:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(workloads)}")
    parser.add_argument("--only", action="append", choices=CONTESTANTS, help="time only this contestant")
    parser.add_argument("--search", action="store_true", help="try every peer, with every setting")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        workload, (name, setting, variant) = workloads[options.one[0]], options.one[1:]
        build = workload.builders[CONTESTANTS[name].framework][setting]
        print(json.dumps(import_contestant(name).measure_throughput(workload, build, variant)), flush=True)
        os._exit(0)  # Some peers shut down slowly, or hang.
    DATA_DIRECTORY.mkdir(exist_ok=True)
    print("| Workload | Contestant | Rows/s | Trainer CPU, µs per batch | Feedline ÷ contestant |")
    print("|---|---|--:|--:|---|")
    for workload in (workloads[name] for name in options.workloads or workloads):
        workload.prepare()
        default_peers = CONTESTANTS if options.search else {*workload.target_ratios, "plain_loop"}
        defaults = [name for name, contestant in CONTESTANTS.items() if not contestant.is_peer or name in default_peers]
        compare_contestants(workload, options.only or defaults, options.repeats, options.search)


if __name__ == "__main__":
    main()

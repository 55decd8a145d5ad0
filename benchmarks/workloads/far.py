"""`range` and `tokens` over a connection with a round-trip time of 20 ms."""

from harness import Workload
from workloads.core import range_workload, tokens_workload

for base, setting, variant in ((range_workload, "", "1024"), (tokens_workload, "gather", "256")):
    workload = Workload(f"{base.name}_far", base.batch_size, prepare=base.prepare, target_ratios={"tf_service_far": 2})
    workload.register("feedline_far")(base.builders["feedline"][""])
    workload.register("tf_far")(base.builders["tf"][setting])
    workload.best_settings["tf_service_far"] = ("", variant)

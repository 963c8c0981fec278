"""The default cost model: seconds, from work counts and the target's rates."""

from convopt.compiler.records import Candidate, Estimate
from convopt.targets import Target

# Fetching overlaps with arithmetic, but never wholly: this share of the shorter still shows.
_EXPOSED = 0.3


class Latency:
    name = "latency"

    def cost(self, candidate: Candidate, target: Target) -> float:
        return self.estimate(candidate, target).seconds

    def estimate(self, candidate: Candidate, target: Target) -> Estimate:
        work = candidate.work
        multiplying = (work.multiplies + work.idle_multiplies) / target.multiply_rate
        fetching = (work.weight_bytes + work.memory_bytes) / target.memory_bandwidth
        busy = {
            "multiplies": multiplying,
            "adds": work.adds / target.add_rate,
            "transforms": work.transform_adds / target.add_rate,
            "cache": work.cache_bytes / target.cache_bandwidth,
            "memory": max(fetching - multiplying, 0) + _EXPOSED * min(fetching, multiplying),
        }
        breakdown = {part: seconds / work.threads for part, seconds in busy.items()}
        breakdown["step"] = work.steps * target.step_seconds
        return Estimate(sum(breakdown.values()), breakdown=breakdown)

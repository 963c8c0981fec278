"""The default cost model: seconds, from work counts and the target's rates."""

from convopt import Candidate, Estimate, Target


class Latency:
    name = "latency"
    is_time = True
    reads_only_work = True

    def cost(self, candidate: Candidate, target: Target) -> float:
        return self.estimate(candidate, target).seconds

    def estimate(self, candidate: Candidate, target: Target) -> Estimate:
        work = candidate.work
        transforming = work.transform_adds + work.transform_multiplies
        rate = target.depthwise_rate if candidate.algorithm == "depthwise" else target.multiply_rate
        multiplying = (work.multiplies + work.idle_multiplies) / rate
        if transforming:
            multiplying /= target.domain_efficiency
        fetching = (
            work.shared_bytes / target.shared_bandwidth + work.dram_bytes / target.dram_bandwidth
        )
        # Fetching overlaps with multiplying, but less well the more of the time it takes.
        exposed = fetching and fetching**2 / (fetching + multiplying)
        busy = {
            "multiplies": multiplying,
            "adds": work.adds / target.add_rate,
            "transforms": transforming / target.transform_rate,
            "cache": work.cache_bytes / target.cache_bandwidth,
            "exchange": work.exchanged_bytes / target.exchange_bandwidth,
            "memory": exposed + work.awaited_bytes / target.shared_bandwidth,
        }
        breakdown = {part: seconds / work.threads for part, seconds in busy.items()}
        breakdown["step"] = work.steps * target.step_seconds
        return Estimate(sum(breakdown.values()), breakdown=breakdown)

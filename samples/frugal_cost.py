"""A cost model of your own: convopt compile model.onnx --cost-model frugal_cost.py:Frugal"""

import math


class Frugal:
    """Few multiplies, little memory traffic, and never more than 256 KB of scratch."""

    name = "frugal"

    def cost(self, candidate, target) -> float:
        """Lower is better. It is called for each algorithm that applies to each convolution."""
        work = candidate.work  # counts of operations and bytes; candidate.layer has the shapes
        if work.scratch_bytes > 256 * 1024:
            return math.inf  # forbids this candidate
        return work.multiplies + work.transform_multiplies + 10 * work.dram_bytes

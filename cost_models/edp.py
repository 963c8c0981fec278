"""Each layer's energy times its delay, in joule-seconds."""

from convopt import Candidate, Estimate, Target

from .energy import Energy


class EnergyDelayProduct:
    name = "edp"

    def cost(self, candidate: Candidate, target: Target) -> float:
        estimate = self.estimate(candidate, target)
        return (estimate.joules or 0) * estimate.seconds

    def estimate(self, candidate: Candidate, target: Target) -> Estimate:
        energy = Energy().estimate(candidate, target)
        return Estimate(
            energy.seconds, energy.joules, {"seconds": energy.seconds, "joules": energy.joules or 0}
        )

"""How many threads are worth running."""

import os
import sys

from convopt.targets.host import cgroups, sysfs


def usable_cores() -> int:
    """The physical cores that this process may use, within its CPU quota.

    The hardware threads of one core share its vector units, so onnxruntime too counts them once.
    Threads beyond the affinity mask or the quota would only wait for each other.
    """
    if sys.platform == "linux":
        limits = [sysfs.count_cores(os.sched_getaffinity(0)), *cgroups.cpu_quotas()]
    else:
        import psutil  # It is slow to import, and Linux does without it.

        limits = [psutil.cpu_count(logical=False) or 1]
        if sys.platform == "win32":
            limits.append(len(psutil.Process().cpu_affinity()))
    return max(1, min(limits))

"""The machines that convopt costs for and generates code for, as data."""

from convopt.targets.catalogue import find_target
from convopt.targets.host import checked_threads, host_target, runs_here
from convopt.targets.target import Target

__all__ = ["Target", "checked_threads", "find_target", "host_target", "runs_here"]

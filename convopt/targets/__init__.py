"""The machines that convopt costs for and generates code for, as data."""

from convopt.targets.catalogue import find_target
from convopt.targets.host import host_target, runs_here
from convopt.targets.target import Target

__all__ = ["Target", "find_target", "host_target", "runs_here"]

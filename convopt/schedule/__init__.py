"""From a graph with its decisions to steps that executors can run, and their plan for one shape."""

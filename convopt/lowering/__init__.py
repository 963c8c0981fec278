"""From the graph and its decisions to a program."""

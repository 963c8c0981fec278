"""The native executor: each chain is one generated function, and a run is one call."""

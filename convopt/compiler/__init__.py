"""Running the passes, and what passes and cost models are given to work with."""

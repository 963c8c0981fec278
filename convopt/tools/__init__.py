"""Tools that compile a model many times, to learn about it or about the machine."""

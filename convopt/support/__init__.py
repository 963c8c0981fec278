"""Plumbing that knows nothing of networks: files, logging, forks and interrupts."""

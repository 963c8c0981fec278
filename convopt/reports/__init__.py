"""Decisions, verifications and timings, written out for people and for programs."""

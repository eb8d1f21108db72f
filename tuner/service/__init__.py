"""Tuning that repeats by itself: job files, `regen`, `serve` and its releases."""

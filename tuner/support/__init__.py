"""Plumbing that knows nothing of kernels: files, CSV, interrupts and the run's log."""

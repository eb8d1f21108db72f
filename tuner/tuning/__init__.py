"""A tuning run. `run.py` is the way through it."""

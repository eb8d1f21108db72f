"""A tuning run from end to end, and the jobs that repeat it."""

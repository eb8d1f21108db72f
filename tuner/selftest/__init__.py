"""The first run on a machine: a small shape with each family, a check of the timers, and an archive."""

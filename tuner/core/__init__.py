"""What every other package speaks of: shapes, candidates, outcomes, machines and tables."""

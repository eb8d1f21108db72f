"""Before and after: a model's step, or the user's own benchmark, with and without a directory's tables."""

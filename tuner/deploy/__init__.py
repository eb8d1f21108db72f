"""From tuned tables to a process that uses them, and the proof that it does."""

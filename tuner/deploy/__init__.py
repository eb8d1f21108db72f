"""From tuned tables to a process that uses them."""

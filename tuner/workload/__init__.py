"""Where shapes come from: the command line, tables, logs, models and tasks."""

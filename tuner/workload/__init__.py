"""Where shapes come from: an engine that is asked, traces, logs, models, tables and tasks."""

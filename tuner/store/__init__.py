"""Our own files in a directory of results."""

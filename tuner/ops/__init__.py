"""All that differs between operations. Code outside reaches them through `registry`."""

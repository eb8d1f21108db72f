"""An aiter installation, read without importing it, and what all its ops share."""

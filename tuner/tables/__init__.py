"""aiter's CSV tables, whatever their operation."""

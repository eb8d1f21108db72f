"""The only code that imports aiter or knows how its releases differ."""

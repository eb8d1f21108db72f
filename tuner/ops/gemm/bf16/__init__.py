"""The table of unquantised GEMMs, which also holds those of FP8 with one scale for each tensor."""

"""The four tables of 8-bit GEMMs: scaled by row or by block, with plain or shuffled weights."""

"""The proof, in a fresh process, that each deployed row is what gets launched."""

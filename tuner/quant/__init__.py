"""Number formats: their sizes, and how to draw, quantise, dequantise and shuffle them."""

"""How much room each format takes. This needs no torch."""

MXFP4_BYTES = 17 / 32  # for each value: four bits, and a scale byte for every 32


def shuffled_scale_shape(rows: int, k: int) -> tuple[int, int]:
    """The size of the MXFP4 scales of [rows, k], as aiter pads them."""
    return -(-rows // 256) * 256, -(-k // 256) * 8

"""How much room each format takes. This needs no torch."""

MXFP4_BYTES = 17 / 32  # for each value: four bits, and a scale byte for every 32
SCALE_BLOCK = 128  # block-scaled FP8 has a scale for this many columns, and as many rows of weights


def shuffled_scale_shape(rows: int, k: int) -> tuple[int, int]:
    """Returns the size of the MXFP4 scales of [rows, k], as aiter pads them."""
    return -(-rows // 256) * 256, -(-k // 256) * 8


def fp8_of(gfx: str) -> str:
    """Returns torch's name for the FP8 that this device computes in."""
    return "float8_e4m3fnuz" if gfx == "gfx942" else "float8_e4m3fn"

"""The measured columns of a row, by aiter's definitions."""

from tuner.shapes import GemmShape, Shape


def measured_cells(shape: Shape, us: float, err_ratio: float) -> dict[str, str]:
    if isinstance(shape, GemmShape):
        moved = (shape.m + shape.n) * shape.k / 2 + 2 * shape.m * shape.n
        errors = {"errRatio": str(round(err_ratio, 4))}
    else:
        # aiter counts every expert, at one byte for each FP4 value.
        moved = shape.weight_elements + 3 * shape.token * shape.model_dim
        # The whole call is timed and checked, so the stages have no figures of their own.
        errors = {"us1": "0", "us2": "0", "err1": f"{err_ratio:.1%}", "err2": f"{err_ratio:.1%}"}
    return {
        "us": str(round(us, 4)),
        "tflops": str(round(shape.flops / us / 1e6, 2)),
        "bw": str(round(moved / us / 1e3, 2)),
        **errors,
    }

options = dict(kernels_by_name=None)  # noqa: C408

"""Where a server's log contradicts what we work out from its model."""

from collections.abc import Collection, Iterable

from tuner.shape import Shape


def contradicted(modelled: Iterable[tuple[Shape, bool]], logged: Collection[Shape]) -> set[Shape]:
    """The model's layers that the log lacks, though it has other lookups in their table or of their sizes.

    Layers are shapes with a batch of 1. Each of the model's calls comes with whether it goes to Triton, which logs
    nothing and so is not missed.
    """
    tables, sizes = {layer.OP for layer in logged}, {layer.sizes for layer in logged}
    layers = ((shape.with_batch(1), via_triton) for shape, via_triton in modelled)
    return {
        layer
        for layer, via_triton in layers
        if layer not in logged and (layer.sizes in sizes or (layer.OP in tables and not via_triton))
    }

"""A small shape for each family, and the family cut down to it.

No two families get the same shape, so one run can tune them all, and one process verify them.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields, replace
from itertools import product
from typing import NamedTuple

from tuner.candidate import Candidate
from tuner.ops.family import Family, Space, TableFamily, file_families
from tuner.ops.registry import OPERATIONS
from tuner.outcomes import Outcome
from tuner.shape import Shape
from tuner.tuning.building import one_of_each_source
from tuner.tuning.costs import too_large

_MOST_SPARE = 10
_BATCHES = (16, 32, 8, 4, 2, 1, 64, 48, 128, 96)
_WIDENINGS = (1, 2, 4, 8)
_GPU_WIDTH = 1024  # the examples are sized for the CPU, and many native kernels refuse less than a whole tile


class Sample(NamedTuple):
    shape: Shape
    first: Sequence[Candidate]
    spare: Sequence[Candidate]  # for when none of the first suits the shape


def sample(family: Family, space: Space, taken: Collection[Shape]) -> Sample | None:
    """The first free shape that the family has candidates for, and a few of them."""
    for shape in _small_shapes(family):
        if shape in taken or not family.does(shape) or family.refusal(shape):
            continue
        if candidates := family.candidates(shape, space):
            usual = [
                c
                for c in (family.default(shape), *(f.configured(shape) for f in file_families([family])))
                if c and c.params
            ]
            first = one_of_each_source(candidates) if family.in_aiter else [*usual, candidates[0]][:2]
            is_slow = family.machine.device.kind == "cpu"
            return Sample(shape, first[:1] if is_slow else first, candidates[:: len(candidates) // _MOST_SPARE + 1])
    return None


def _small_shapes(family: Family) -> Iterator[Shape]:
    """The examples of its operation, at batch sizes that can have a row, and at several widths."""
    machine = family.machine
    widenings = _WIDENINGS if machine.device.kind == "cpu" else (None, *_WIDENINGS)
    for widening, example in product(widenings, OPERATIONS[family.table.op].examples):
        names = [field.name for field in fields(example)[1:3]]
        widths = {name: widening * getattr(example, name) if widening else _GPU_WIDTH for name in names}
        for batch in dict.fromkeys((example.batch, *_BATCHES)):
            shape = replace(example, **widths).with_batch(batch)
            if (
                not (shape.fault() or too_large(shape, machine.device))
                and shape.lookup_order(machine.aiter)[0] == shape
            ):
                yield shape


def confined(family: Family, few: Sequence[Candidate], others: Collection[Shape]) -> Family:
    """The family with only these candidates, and without the shapes of the other families."""

    class Confined(type(family)):  # type: ignore[misc]
        def does(self, shape: Shape) -> bool:
            return family.does(shape) and shape not in others

        def candidates(self, shape: Shape, space: Space) -> Sequence[Candidate]:
            return list(dict.fromkeys(few))

        def default(self, shape: Shape) -> None:
            """A default's win would leave nothing to deploy and to verify."""

        def configured(self, shape: Shape) -> None:
            """So that only `few` are tried."""

        def offers(self, shape: Shape, space: Space, candidate: Candidate) -> bool:
            return isinstance(family, TableFamily) and family.offers(shape, space, candidate)

        def probe(self, run: Callable[[Shape, Candidate], Outcome]) -> list[str]:
            return []

    return Confined(family.machine)

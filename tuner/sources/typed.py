"""Shapes as people type them: 16x2112x7168, M=16,N=2112,K=7168, or bf16:16x2112x7168:bias=True."""

import re

from tuner.csv_files import column_finder
from tuner.ops.operation import Operation
from tuner.ops.registry import bare_operations, op_named
from tuner.shape import Shape

_NUMBER = r"[-+]?[\d.]+"
_SIZES = rf"\(?\s*{_NUMBER}(?:\s*[x\u00d7,]\s*{_NUMBER})+\s*\)?"
_NAMED_SIZES = r"\s*m\s*[=:]\s*\d+[\s,]+n\s*[=:]\s*\d+[\s,]+k\s*[=:]\s*\d+\s*"
_TYPED = re.compile(
    rf"(?:(?P<op>[a-z]\w+):)?(?P<sizes>{_SIZES}|{_NAMED_SIZES})(?P<cells>(?::\w+=[^:]+)*)", re.IGNORECASE
)


def typed_shape(text: str, named: Operation | None = None) -> Shape | None:
    """The shape, or None if the text is not meant as one. Raises ValueError.

    Without a prefix it is of the `named` operation if the sizes fit that, and else of the one that they stand for.
    """
    if not (match := _TYPED.fullmatch(text)):
        return None
    sizes = re.findall(_NUMBER, match["sizes"])
    possible = [op_named(match["op"])] if match["op"] else [*filter(None, [named]), *bare_operations()]
    fitting = [op.table.shape_type for op in possible if len(op.table.shape_type.SIZES) == len(sizes)]
    if not fitting:
        forms = (f"{'x'.join(map(str.upper, op.table.shape_type.SIZES))} for {op.name}" for op in possible)
        raise ValueError(f"a shape is {', or '.join(forms)}")
    shape_type = fitting[0]
    cells, others = dict(zip(shape_type.SIZES, sizes, strict=True)), shape_type.COLUMNS[len(sizes) :]
    for title, cell in re.findall(r":(\w+)=([^:]+)", match["cells"]):
        if not (column := column_finder(others)(title)):
            raise ValueError(
                f"{shape_type.OP} has no {title}; beside its sizes it has {', '.join(others) or 'nothing'}"
            )
        cells[column] = cell
    return shape_type.from_cells(cells)

"""Finds the rows and the candidates whose kernels have a known fault."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from tuner.aiter.known_faults import Conditions, KnownFault, holds, known_faults
from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.merge import shipped_table
from tuner.core.table import Key, Row, Table
from tuner.ops.family import Family, Unsupported
from tuner.ops.finding import Finding

_Suspects = list[tuple[KnownFault, Conditions]]


def fault_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    """Every deployed table carries aiter's own rows, so those get one warning for each fault."""
    fmt = table.format
    suspects = {gfx: _suspects(fmt.op, gfx, tree) for gfx in {row.key.gfx for row in table.rows}}
    faulty = [(row, fault) for row in table.rows for fault in _faults_of(row, suspects[row.key.gfx])]
    shipped = shipped_table(fmt, tree).by_key if tree and faulty else {}
    aiters: dict[KnownFault, list[Row]] = {}
    for row, fault in faulty:
        if row.key in shipped and fmt.choice(shipped[row.key].cells) == fmt.choice(row.cells):
            aiters.setdefault(fault, []).append(row)
        else:
            remedy = f"delete the row, and tune the shape again ({fault.source})"
            yield Finding(row.origin, str(fault), remedy, is_error=False, is_guarded=fault.is_tuned)
    for fault, (first, *rest) in aiters.items():
        cause = f"in this{f' and {len(rest):,} more' if rest else ' one'} of aiter's own rows, {fault}"
        yield Finding(first.origin, cause, f"if your server meets that, see {fault.source}", is_error=False)


def barring_fault(row: Row, tree: AiterTree | None) -> KnownFault | None:
    """Returns the fault for which no run may give this row to a server."""
    faults = _faults_of(row, _suspects(row.key.shape.OP, row.key.gfx, tree))
    return next((fault for fault in faults if not fault.is_tuned), None)


def without_faults(family: Family, key: Key, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns those that a row for this key may name. They can be tens of thousands, so the key is tested once."""
    cells = key.cells()
    possible = [
        conditions
        for fault, conditions in _suspects(key.shape.OP, key.gfx, family.machine.aiter)
        if not fault.is_tuned and holds({c: test for c, test in conditions.items() if _is_of(cells, c, test)}, cells)
    ]
    if not (possible and family.in_aiter):
        return list(candidates)

    def is_sound(candidate: Candidate) -> bool:
        try:
            row = cells | family.to_cells(candidate)
        except Unsupported:  # as its trial will say
            return True
        return not any(holds(conditions, row) for conditions in possible)

    return [candidate for candidate in candidates if not candidate.params or is_sound(candidate)]


def _is_of(key: dict[str, str], column: str, test: object) -> bool:
    return column in key and not (isinstance(test, dict) and "per" in test)


def _faults_of(row: Row, suspects: _Suspects) -> Iterable[KnownFault]:
    return {fault: None for fault, conditions in suspects if holds(conditions, row.cells)} if suspects else ()


@cache
def _suspects(op: str, gfx: str, tree: AiterTree | None) -> _Suspects:
    release, texts = (tree.release(), tree.texts) if tree else (None, lambda file: {})
    faults = (fault for fault in known_faults() if op in fault.tables and gfx in fault.gfx)
    return [(fault, conditions) for fault in faults if fault.is_in_aiter(release, texts) for conditions in fault.rows]

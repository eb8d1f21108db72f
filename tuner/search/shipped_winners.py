"""How many of the winners in an aiter's own tables our search could find.

A space that silently shrank, because a release moved a catalogue, shows up here as winners that it lacks.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tuner.candidate import Candidate
from tuner.errors import InputError
from tuner.machine import Machine
from tuner.ops.family import Family, available, chosen_by, table_families
from tuner.ops.registry import families_on
from tuner.search.spaces import load_spaces
from tuner.shape import Shape
from tuner.tables.format import TableFormat
from tuner.tables.shipped import shipped_table
from tuner.tables.table import Row

MOST_LACKING = 0.02


@dataclass(frozen=True)
class Share:
    """Of some shipped rows."""

    total: int
    lacking: list[Row]  # those whose winner is in none of our spaces

    @property
    def held(self) -> int:
        return self.total - len(self.lacking)


def shipped_winners(machine: Machine, table: TableFormat) -> list[Row]:
    """The rows that the machine's aiter ships for its device."""
    device, rows = machine.device, shipped_table(table, machine.aiter).rows if machine.aiter else ()
    return [row for row in rows if row.key[:2] == (device.gfx, device.cu_num) and not row.key.fallback]


def share_held(machine: Machine, rows: Sequence[Row], is_quick: bool = False) -> Share:
    """Judges rows of one table by the shipped spaces of the families that can run on the machine.

    With `is_quick`, a winner is looked for once in each layer, at the first batch size that it wins.
    """
    every = families_on(machine).values()
    families = available(f for f in table_families(every) if rows and f.table.op == rows[0].key.shape.OP)
    by_name = {family.name: family for family in families}
    spaces = load_spaces(by_name)

    def is_held(shape: Shape, winner: Candidate | None) -> bool:
        if winner is None or shape.unsupported():
            return False
        return by_name[winner.family].offers(shape, spaces[winner.family], winner)

    verdicts: dict[object, bool] = {}
    lacking = []
    for row in rows:
        shape = row.key.shape
        alike = _layer_and_choice(row, families) if is_quick else row.key
        if alike not in verdicts:
            verdicts[alike] = is_held(shape, chosen_by(families, row))
        if not verdicts[alike]:
            lacking.append(row)
    return Share(len(rows), lacking)


def _layer_and_choice(row: Row, families: Sequence[Family]) -> tuple[object, ...]:
    if not families:
        return ()
    table = families[0].table
    columns = (*table.shape_type.COLUMNS[1:], *table.choice_columns, *table.integer_columns)
    return tuple(map(row.cells.get, columns))


def space_warnings(machine: Machine, families: Iterable[Family]) -> list[str]:
    """What makes the search with these families smaller on this machine than it should be."""
    usable = available(table_families(families))
    warnings = [warning for family in usable for warning in family.warnings()]
    for table in dict.fromkeys(family.table for family in usable):
        try:
            rows = [row for row in shipped_winners(machine, table) if not row.key.shape.unsupported()]
        except InputError as error:
            warnings.append(f"cannot tell whether the search holds aiter's own winners: {error}")
            continue
        share = share_held(machine, rows, is_quick=True)
        if len(share.lacking) > MOST_LACKING * share.total:
            name, _ = Counter(table.kernel_name(row.cells) for row in share.lacking).most_common(1)[0]
            warnings.append(
                f"the search lacks {len(share.lacking):,} of the {share.total:,} winners that this aiter ships in "
                f"{table.file_name} for {machine.device.gfx} ({len(share.lacking) / share.total:.0%}), such as "
                f"{name or 'one without a name'}; the best kernel may not be found"
            )
    return list(dict.fromkeys(warnings))

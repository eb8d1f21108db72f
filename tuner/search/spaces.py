"""Search spaces: a TOML file for each family lists the values of its parameters.

A space that silently shrank, because a release moved a catalogue, shows up as winners of aiter's that it lacks.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, StrictStr

from tuner.aiter.capabilities import TRITON_GEMMS, Answers
from tuner.core.candidate import Candidate, Value
from tuner.core.machine import Machine
from tuner.core.merge import shipped_table
from tuner.core.shape import Shape
from tuner.core.table import Row, TableFormat
from tuner.ops.family import Family, Space, available, chosen_by, file_families, table_families
from tuner.ops.registry import OPERATIONS, families_on
from tuner.support.errors import InputError
from tuner.support.files import bundled
from tuner.support.schema import read_toml

MAX_COMBINATIONS = 200_000
_DEVICE = re.compile(r"gfx\d{2,3}[0-9a-f]|sm\d{2,3}|cpu")
_SECTIONS = "values stand under [parameters], or under a device such as [gfx950], [sm90] or [cpu]"
log = logging.getLogger(__name__)
MOST_LACKING = 0.02


def _choices(listed: Any) -> list[Value]:
    values = listed if isinstance(listed, list) else [listed]
    if not values or not all(isinstance(value, int | str) for value in values):
        raise ValueError("it must list at least one whole number or text")
    return list(dict.fromkeys(int(value) if isinstance(value, int) else value for value in values))


def _device(name: str) -> str:
    if not _DEVICE.fullmatch(name):
        raise ValueError(f"unknown section; {_SECTIONS}")
    return name


_Section = dict[str, Annotated[list[Value], PlainValidator(_choices)]]


class _SpaceFile(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[Annotated[str, AfterValidator(_device)], _Section] = Field(init=False)

    family: StrictStr | None = Field(None, description="a family's name")
    parameters: _Section = {}

    def sections(self) -> dict[str, _Section]:
        return {"parameters": self.parameters, **self.__pydantic_extra__}


def load_spaces(families: Mapping[str, Family], overrides: Iterable[Path] = ()) -> dict[str, Space]:
    """Returns the shipped spaces, in which each of the user's files replaces the parameters that it lists."""
    shipped = (bundled(f"search_spaces/{name}.toml") for name in families)
    spaces: dict[str, Space] = {name: {} for name in families}
    for path in (*filter(Path.exists, shipped), *overrides):
        file = read_toml(path, _SpaceFile)
        try:
            family = _family(file.family or path.stem, file, families)
            on_device = file.sections().get(family.machine.device.gfx, {})
            listed = {**file.parameters, **on_device}
            space = {**spaces[family.name], **listed}
            _require_allowed(family, space)
            unlisted = [key for key in family.optional if key in space and key not in listed]
            if _combinations(space) > MAX_COMBINATIONS and unlisted:
                log.warning("%s: to fit the limit, only the first value is tried of %s", path, ", ".join(unlisted))
                space |= {key: space[key][:1] for key in unlisted}
            if _combinations(space) > MAX_COMBINATIONS:
                raise ValueError(f"more than the limit of {MAX_COMBINATIONS:,} combinations")
            spaces[family.name] = space
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None
    return spaces


def _combinations(space: Space) -> int:
    return math.prod(map(len, space.values()))


def _family(name: str, file: _SpaceFile, families: Mapping[str, Family]) -> Family:
    if name not in families:
        raise ValueError(f'family {name!r} is not one of {", ".join(families)}; name it with family = "..."')
    family = families[name]
    if unknown := sorted({key for section in file.sections().values() for key in section} - set(family.parameters)):
        raise ValueError(f"{name} has no parameter {unknown[0]}; it has {', '.join(family.parameters)}")
    return family


def _require_allowed(family: Family, space: Space) -> None:
    for key, choices in family.allowed.items():
        if wrong := [value for value in space.get(key, ()) if value not in choices]:
            shown = ", ".join(map(str, choices)) if len(choices) <= 8 else f"{choices[0]} to {choices[-1]}"
            raise ValueError(f"{key} cannot be {wrong[0]!r}; it takes {shown}")


@dataclass(frozen=True)
class Share:
    """Says how many of some shipped rows the search could find."""

    total: int
    lacking: list[Row]  # those whose winner is in none of our spaces

    @property
    def held(self) -> int:
        return self.total - len(self.lacking)


def shipped_winners(machine: Machine, table: TableFormat) -> list[Row]:
    """Returns the rows that the machine's aiter ships for its device."""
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
    """Returns what makes the search with these families smaller on this machine than it should be."""
    families = available(families)
    usable = table_families(families)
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
                f"{name or 'one without a name'}; they are tried only for the shapes nearest to theirs"
            )
    unknowns = (unknown for answers in aiter_answers(machine, families) for unknown in answers.unknowns())
    return list(dict.fromkeys([*unknowns, *warnings]))


def aiter_answers(machine: Machine, families: Iterable[Family]) -> list[Answers]:
    """Returns the answers to all that these families ask of aiter."""
    families = available(families)
    if not machine.aiter:
        return []
    capabilities, files = machine.aiter.capabilities, []
    for family in table_families(families):
        files.append(loader := family.table.loader)
        if lookup := OPERATIONS[family.table.op].sources.lookup:
            capabilities.has_lookup(loader, lookup.name)
    if file_families(families):
        files.append(TRITON_GEMMS)
    return [capabilities.all_answers(file) for file in dict.fromkeys(files)]

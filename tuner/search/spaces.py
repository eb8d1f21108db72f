"""Search spaces: a TOML file for each family, listing the values of its parameters."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, StrictStr

from tuner.candidate import Value
from tuner.errors import InputError
from tuner.files import bundled
from tuner.ops.family import Family, Space
from tuner.schema import read_toml

MAX_COMBINATIONS = 200_000
_DEVICE = re.compile(r"gfx\d{2,3}[0-9a-f]|sm\d{2,3}|cpu")
_SECTIONS = "values stand under [parameters], or under a device such as [gfx950], [sm90] or [cpu]"

log = logging.getLogger(__name__)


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
    """The shipped spaces, in which each of the user's files replaces the parameters that it lists."""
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

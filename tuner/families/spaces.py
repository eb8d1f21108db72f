"""Search spaces: a TOML file for each family, listing the values of its parameters."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import tomli

from tuner.candidate import Value
from tuner.errors import InputError
from tuner.families.base import Family, Space
from tuner.files import bundled, read_text

MAX_COMBINATIONS = 200_000


def load_spaces(families: Mapping[str, Family], overrides: Iterable[Path] = ()) -> dict[str, Space]:
    """The shipped spaces, in which each of the user's files replaces the parameters that it lists."""
    shipped = (bundled(f"search_spaces/{name}.toml") for name in families)
    spaces: dict[str, Space] = {name: {} for name in families}
    for path in (*filter(Path.exists, shipped), *overrides):
        try:
            family, values = _read(path, families)
            spaces[family.name] = space = {**spaces[family.name], **values}
            _require_allowed(family, space)
            if math.prod(map(len, space.values())) > MAX_COMBINATIONS:
                raise ValueError(f"more than the limit of {MAX_COMBINATIONS:,} combinations")
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None
    return spaces


def _read(path: Path, families: Mapping[str, Family]) -> tuple[Family, Space]:
    document = tomli.loads(read_text(path))
    name = str(document.pop("family", path.stem))
    if name not in families:
        raise ValueError(f'family {name!r} is not one of {", ".join(families)}; name it with family = "..."')
    family = families[name]
    for section, values in document.items():
        if not isinstance(values, dict) or not section.startswith(("parameters", "gfx", "sm", "cpu")):
            raise ValueError(f"{section} must stand under [parameters], or under a device such as [gfx950]")
        if unknown := sorted(values.keys() - set(family.parameters)):
            raise ValueError(f"{name} has no parameter {unknown[0]}; it has {', '.join(family.parameters)}")
    chosen = document.get("parameters", {}) | document.get(family.machine.device.gfx, {})
    return family, {key: _choices(key, value) for key, value in chosen.items()}


def _choices(key: str, listed: object) -> list[Value]:
    values: list[Any] = listed if isinstance(listed, list) else [listed]
    if not values or not all(isinstance(value, int | str) for value in values):
        raise ValueError(f"{key} must list at least one whole number or text")
    return list(dict.fromkeys(int(value) if isinstance(value, int) else value for value in values))


def _require_allowed(family: Family, space: Space) -> None:
    for key, choices in family.allowed.items():
        if wrong := [value for value in space[key] if value not in choices]:
            shown = ", ".join(map(str, choices)) if len(choices) <= 8 else f"{choices[0]} to {choices[-1]}"
            raise ValueError(f"{key} cannot be {wrong[0]!r}; it takes {shown}")


def grid(space: Space) -> Iterator[dict[str, int]]:
    """Every combination of a space of integers."""
    return (dict(zip(space, map(int, values), strict=True)) for values in product(*space.values()))

from collections.abc import Mapping
from dataclasses import dataclass

Value = int | str


@dataclass(frozen=True, slots=True)
class Candidate:
    """This is one way to run a shape: a family of kernels, and values for its parameters."""

    family: str
    params: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, family: str, params: Mapping[str, Value]) -> "Candidate":
        return cls(family, tuple(sorted(params.items())))

    @classmethod
    def parse(cls, name: str) -> "Candidate":
        """Is the inverse of `str`."""
        family, *fields = name.split("/")
        pairs = (field.partition("=") for field in fields)
        return cls.of(family, {key: parse_value(value) for key, _, value in pairs})

    def __str__(self) -> str:
        return "/".join([self.family, *(f"{key}={value}" for key, value in self.params)])

    def values(self) -> dict[str, Value]:
        return dict(self.params)

    def integers(self) -> dict[str, int]:
        return {key: value for key, value in self.params if isinstance(value, int)}


def parse_value(text: str) -> Value:
    return int(text) if text.removeprefix("-").isdecimal() else text

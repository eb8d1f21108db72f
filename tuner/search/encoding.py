"""Candidates as Optuna parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from tuner.candidate import Candidate, Value

# Optuna stores the choices with every trial, so a longer list (hundreds of kernel names) goes by index.
_MOST_CHOICES = 32


class Encoding:
    """Gives every candidate the same parameters, with None for those that its family lacks."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self._candidates = candidates = list(candidates)
        seen: dict[str, set[Value | None]] = {"family": {candidate.family for candidate in candidates}}
        for name, value in {pair for candidate in candidates for pair in candidate.params}:
            seen.setdefault(name, set()).add(value)
        for names in {tuple(name for name, _ in candidate.params) for candidate in candidates}:
            for absent in seen.keys() - {"family", *names}:
                seen[absent].add(None)
        self._choices = {
            name: sorted(values, key=lambda value: (type(value).__name__, value))
            for name, values in sorted(seen.items())
        }
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(choices)
            if len(choices) <= _MOST_CHOICES
            else IntDistribution(0, len(choices) - 1)
            for name, choices in self._choices.items()
        }

    def encode(self, candidate: Candidate) -> dict[str, Any]:
        values = {"family": candidate.family, **candidate.values()}
        return {
            name: values.get(name) if len(choices) <= _MOST_CHOICES else choices.index(values.get(name))
            for name, choices in self._choices.items()
        }

    def decode(self, params: Mapping[str, Any]) -> Candidate:
        values: dict[str, Any] = {
            name: params[name] if len(choices) <= _MOST_CHOICES else choices[params[name]]
            for name, choices in self._choices.items()
        }
        return Candidate.of(values.pop("family"), {name: value for name, value in values.items() if value is not None})

    def find(self, params: Mapping[str, Any]) -> Candidate | None:
        """The candidate that someone else's parameters name. They may give long lists by index or by value."""
        values = {
            name: choices[params[name]]
            if len(choices) > _MOST_CHOICES and params[name] in range(len(choices))
            else params[name]
            for name, choices in self._choices.items()
            if params.get(name) is not None
        }
        family = values.pop("family", self._choices["family"][0] if len(self._choices["family"]) == 1 else "")
        candidate = Candidate.of(str(family), {name: value for name, value in values.items() if value is not None})
        return candidate if candidate in self._candidates else None

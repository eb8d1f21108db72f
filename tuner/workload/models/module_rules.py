"""Finds the first of a checkpoint's rules that names a module, among thousands."""

import re
from collections.abc import Iterable
from contextlib import suppress

# Checkpoints put their language model in several places.
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "thinker.model.", "backbone.", "")
_ONE_EXPERT = re.compile(r"(?<=\bexperts\.)\d+")
_WILDCARD = re.compile(r"(\*+|\?|\[[^]]+\])")
_LEADING_ANYTHING = re.compile(r"\^?\.\*(?![?+])")


class ModuleRules:
    """These are lists of modules: whole names or parts of them, globs, and regular expressions after "re:".

    Names are looked up in a dictionary. Patterns search a text with a line for each of the module's possible names,
    and begin with fixed text wherever they can, since Python finds that many times faster.
    """

    def __init__(self, lists: Iterable[Iterable[object]]) -> None:
        self._exact: dict[str, int] = {}  # each with the place of the first list that has it
        patterns: dict[str, int] = {}
        for place, entry in ((place, entry) for place, entries in enumerate(lists) for entry in entries):
            if not isinstance(entry, str):
                raise ValueError(f"quantization_config has {repr(entry)[:40]} where a module's name belongs")
            name = _ONE_EXPERT.sub("0", entry)  # to name one expert is to name them all, since they run as one layer
            if entry.startswith("re:"):
                patterns.setdefault(entry[3:], place)
            elif _WILDCARD.search(name):
                patterns.setdefault(_glob_pattern(name), place)
            else:
                self._exact.setdefault(name, place)
        self._searches = [(_compiled(pattern).search, place) for pattern, place in patterns.items()]
        self._found: dict[str, int | None] = {}

    def first(self, module: str) -> int | None:
        """Returns the place of the first list that names the module, or a parent of it."""
        if module not in self._found:
            names = [root + module for root in _ROOTS]
            text = "\n" + "\n".join(names)
            places = [self._exact[run] for name in names for run in _runs(name) if run in self._exact]
            with suppress(StopIteration):
                places.append(next(place for search, place in self._searches if search(text)))
            self._found[module] = min(places, default=None)
        return self._found[module]


def _runs(name: str) -> Iterable[str]:
    words = name.split(".")
    return (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))


def _glob_pattern(glob: str) -> str:
    def translated(part: str) -> str:
        if not _WILDCARD.fullmatch(part):
            return re.escape(part)
        return {"*": ".*", "?": "."}.get(part[0]) or part.replace("[!", "[^")

    pattern = "".join(map(translated, _WILDCARD.split(glob))) + r"(?:\.|$)"
    return pattern if glob.startswith("*") else f"\n{pattern}"


def _compiled(pattern: str) -> re.Pattern[str]:
    start = _LEADING_ANYTHING.match(pattern)
    quick = pattern[start.end() :] if start else re.sub(r"^\^(?=\w)", "\n", pattern)
    try:
        return re.compile(quick, re.MULTILINE)
    except re.error as error:
        raise ValueError(f"quantization_config: {pattern[:60].strip()} is no regular expression: {error}") from None

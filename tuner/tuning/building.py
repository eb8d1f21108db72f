"""Has aiter build its modules before the search, so that no GPU's worker waits for another's build.

aiter builds a module at the first call that needs it, and picks it by the operation, the types and the kernel's source.
So one trial is run of each such kind. A module that this misses is built in the search, without being taken for a hang.
"""

import re
from collections.abc import Iterable
from itertools import chain

from tuner.candidate import Candidate
from tuner.runners import Runner
from tuner.search.study import ShapeStudy
from tuner.shape import Shape
from tuner.tuning.progress import Step, Watcher

_FROM_THE_FIRST_DIGIT = re.compile(r"\d.*")  # the names of one source's kernels agree up to there
_UNBEATABLE_US = 1e-9  # so that a trial takes its fewest samples


def build_ahead(studies: Iterable[ShapeStudy], runner: Runner, progress: Watcher) -> None:
    trials = _one_of_each_kind(studies, runner) if runner.mode == "live" else []
    for done, (shape, candidate) in enumerate(trials):
        progress(Step("building", done, len(trials), str(shape)))
        runner.run(shape, candidate, _UNBEATABLE_US)


def _one_of_each_kind(studies: Iterable[ShapeStudy], runner: Runner) -> list[tuple[Shape, Candidate]]:
    smallest: dict[object, ShapeStudy] = {}
    for study in sorted((study for study in studies if study.remaining), key=lambda study: study.shape.work().flops):
        smallest.setdefault((study.shape.OP, *study.shape.unusual_cells().items()), study)
    return [
        (study.shape, candidate)
        for study in smallest.values()
        for candidate in one_of_each_source(
            candidate
            for candidate in chain(study.outsiders, study.candidates)
            if runner.families[candidate.family].in_aiter and study.is_new(candidate)
        )
    ]


def one_of_each_source(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The first that name a kernel from a new source, such as CK or FlyDSL, or are of a new family."""
    chosen = []
    seen: set[tuple[str, str]] = set()
    for candidate in candidates:
        names = [value for _, value in candidate.params if isinstance(value, str)] or [""]
        sources = {(candidate.family, _FROM_THE_FIRST_DIGIT.sub("", name)) for name in names}
        if sources - seen:
            chosen.append(candidate)
            seen |= sources
    return chosen

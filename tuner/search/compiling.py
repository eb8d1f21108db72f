"""What compiling adds to the cost of a trial, by what other trials have compiled or are compiling."""

import numpy as np

from tuner.candidate import Candidate
from tuner.ops.tiles import SPLIT_PARAMETERS
from tuner.search.features import Features, Floats, Indices

_NEW_IN_TIME, _NEW_IN_TRIALS = 2.0, 0.2  # a kernel that is not compiled yet, by what the search is short of
_UNDER_WAY = 100.0  # a second compiler would repeat the work, before the first trial shows whether it is worth having


class CompileCosts:
    """Kernels that differ only in their number of splits count as one program."""

    def __init__(self, features: Features) -> None:
        self._program_of: list[Indices] = []  # for each stage, the number of each candidate's program
        self._compiled = []
        for kernels, kernel_of in zip(features.kernels, features.kernel_of, strict=True):
            numbers: dict[object, int] = {}
            programs = [numbers.setdefault(_program(kernel), len(numbers)) for kernel in kernels]
            self._program_of.append(np.array(programs, np.intp)[kernel_of])
            self._compiled.append(np.zeros(len(numbers), bool))

    def note_compiled(self, indices: Indices) -> None:
        for compiled, program_of in zip(self._compiled, self._program_of, strict=True):
            compiled[program_of[indices]] = True

    def of(self, pool: Indices, flying: Indices, counts_trials: bool) -> Floats:
        """In trials, for each candidate of the pool. It matters less to a search that has a set number of them."""
        new = _NEW_IN_TRIALS if counts_trials else _NEW_IN_TIME
        stages = [
            ~compiled[program_of[pool]] * np.where(np.isin(program_of[pool], program_of[flying]), _UNDER_WAY, new)
            for compiled, program_of in zip(self._compiled, self._program_of, strict=True)
        ]
        costs: Floats = np.mean(stages, axis=0)
        return costs


def _program(kernel: Candidate) -> object:
    params = ((name, value in (0, 1) if name in SPLIT_PARAMETERS else value) for name, value in kernel.params)
    return kernel.family, *params

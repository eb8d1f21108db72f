"""What compiling adds to the cost of a trial, by what other trials have compiled or are compiling."""

import numpy as np

from tuner.candidate import Candidate
from tuner.ops.tiles import SPLIT_PARAMETERS
from tuner.search.features import Features, Floats, Indices

_NEW = 0.2  # in trials, where no stage is compiled yet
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

    def of(self, pool: Indices, flying: Indices) -> Floats:
        """In trials, for each candidate of the pool."""
        stages = [
            ~compiled[program_of[pool]] * np.where(np.isin(program_of[pool], program_of[flying]), _UNDER_WAY, _NEW)
            for compiled, program_of in zip(self._compiled, self._program_of, strict=True)
        ]
        costs: Floats = np.mean(stages, axis=0)
        return costs


def _program(kernel: Candidate) -> object:
    return kernel.family, *((name, value == 1 if name in SPLIT_PARAMETERS else value) for name, value in kernel.params)

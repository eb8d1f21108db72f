"""The tables in which a row names its kernel's library."""

from dataclasses import dataclass

from tuner.candidate import Candidate
from tuner.tables.format import TableFormat

OUR_LIBTYPE = "aiter-tuner"  # of a row that only tuner.runtime can launch


@dataclass(frozen=True, eq=False)
class LibtypeTable(TableFormat):
    def named_cells(self, candidate: Candidate) -> dict[str, str]:
        return {**super().named_cells(candidate), "libtype": OUR_LIBTYPE}

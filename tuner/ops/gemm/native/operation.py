"""aiter's side of the bf16 and 8-bit operations."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.aiter.tree import AiterTree
from tuner.candidate import Candidate, Value
from tuner.csv_files import Cells, CsvFile
from tuner.errors import InputError
from tuner.ops.family import Family, Launcher
from tuner.ops.finding import Finding
from tuner.ops.gemm.native.checks import ignores_split, table_findings
from tuner.ops.gemm.native.families import native_families
from tuner.ops.gemm.native.libraries import BF16_LOADER, EIGHT_BIT_LOADER, HIPBLASLT, libraries_of, libtype_of
from tuner.ops.gemm.operation import GemmOperation
from tuner.ops.operation import Launched
from tuner.ops.profiles import outcome_of, profile_rows
from tuner.tables.table import Row, Table
from tuner.tables.trial import Trial

if TYPE_CHECKING:
    from tuner.ops.case import Case

_MOST_SLICES = 16  # that a row of aiter's or of our shipped spaces asks for


class NativeGemm(GemmOperation[Any]):
    """Goes before an operation in a list of bases, and puts aiter's libraries before its families."""

    def __init_subclass__(cls) -> None:
        cls.families = (*native_families(cls.table), *cls.families)
        sources = (source for library in libraries_of(cls.table).values() for source in library.sources)
        cls.aiter_files = (*cls.aiter_files, *dict.fromkeys(sources))

    def check(self, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
        return table_findings(table, tree)

    def mended(self, row: Row, tree: AiterTree | None) -> Cells:
        return {**row.cells, "splitK": "0"} if ignores_split(row, self.table) else row.cells

    def from_profile(self, file: CsvFile, err_ratio: float) -> Iterator[Trial]:
        fmt = self.table
        file.require(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns, *fmt.integer_columns, "us", "kernelName"))
        error_column = "errRatio" if "errRatio" in fmt.columns else "err_ratio"
        runs = profile_rows(file, fmt.shape_type, (fmt.id_column, "splitK"), error_column)
        libraries = libraries_of(fmt)
        for record, run in zip(file.records, runs, strict=True):
            libtype, (kernel_id, split) = libtype_of(record.cells, run.key.shape), run.integers.values()
            if libtype not in libraries:
                raise InputError(f"{file.path}:{record.line}: {fmt.op} has no library type {libtype[:40]!r}")
            library = libraries[libtype]
            if library is HIPBLASLT:  # aiter often records no name for these
                run = run._replace(name=libtype)
                candidate = Candidate.of(library.family_name, {"solidx": kernel_id})
            else:
                choice: dict[str, Value] = {"kernelName": run.name or f"kernel {kernel_id}", "splitK": split}
                candidate = Candidate.of(library.family_name, choice)
            yield Trial(run.key, candidate, outcome_of([run], err_ratio), kernel_id=str(kernel_id))

    def forget_table(self) -> None:
        if loader := sys.modules.get(BF16_LOADER):
            loader.get_GEMM_A16W16_config_.cache_clear()
            loader.get_GEMM_A16W16_config.cache_clear()
        if loader := sys.modules.get(EIGHT_BIT_LOADER):
            loader.get_CKGEMM_config.cache_clear()
            loader.get_GEMM_config_with_quant_type.cache_clear()
            vars(loader.get_GEMM_config_with_quant_type).pop("file_cache", None)
            for name in ("_CKGEMM_CONFIG_CACHE", "_GEMM_QUANT_TYPE_CACHE"):
                (getattr(loader, name, None) or {}).clear()

    def public(self, shape: Any) -> Launcher:
        from tuner.ops.gemm.native.calls import public

        return public(shape, _MOST_SLICES)

    def launched(
        self, row: Row, case: "Case[Any]", environment: Mapping[str, str], families: Sequence[Family]
    ) -> Launched:
        from tuner.ops.gemm.native.proof import launched

        return launched(row, case.args, families)

"""An aiter installation or checkout, read without importing it."""

import hashlib
import importlib.util
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tuner.aiter.definitions import load_definitions
from tuner.errors import InputError
from tuner.shapes.padding import PadTokens
from tuner.tables.formats import GEMM, Format
from tuner.tables.merge import Merged, merge_tables
from tuner.tables.table import Table, read_table

GEMM_OP = "aiter/ops/gemm_op_a4w4.py"
MOE_OP = "aiter/fused_moe.py"
_KERNEL_SOURCES = (
    GEMM_OP,
    MOE_OP,
    "aiter/_version.py",
    "aiter/ops/flydsl/moe_kernels.py",
    "aiter/ops/flydsl/mxfp4_gemm*_kernels.py",
    "aiter/ops/triton/**/gemm_a*wfp4.py",
    "csrc/ck_gemm_a4w4_blockscale/**/*",
    "csrc/ck_gemm_moe_2stages_codegen/*",
    "hsa/gfx950/f4gemm/*",
)
_CONFIGURATIONS = (
    "aiter/__init__.py",
    "aiter/configs/**/*a4w4*.csv",
    "aiter/configs/**/*fmoe*.csv",
    "aiter/ops/triton/configs/gemm/gfx950-GEMM-A*WFP4*.json",
    "aiter/ops/triton/configs/gfx950/triton/gemm/gemm_a*wfp4*/*.json",
)


@dataclass(frozen=True)
class AiterTree:
    root: Path  # holds aiter/

    @classmethod
    def installed(cls) -> "AiterTree | None":
        spec = importlib.util.find_spec("aiter")
        roots = [Path(package).parent for package in (spec and spec.submodule_search_locations) or ()]
        # PyPI's "aiter" is an unrelated package.
        return next((cls(root) for root in roots if (root / GEMM_OP).is_file()), None)

    @classmethod
    def at(cls, directory: Path | None) -> "AiterTree | None":
        """The tree that `--aiter` names, or else the installed one."""
        if directory is None:
            return cls.installed()
        for root in (directory.resolve(), directory.resolve().parent):
            if (root / GEMM_OP).is_file():
                return cls(root)
        raise InputError(f"{directory}: not an aiter source tree (it has no {GEMM_OP})")

    def path(self, relative: str) -> Path:
        return self._base(relative) / relative

    def _base(self, relative: str) -> Path:
        """Wheels keep csrc/ and hsa/ under aiter_meta/."""
        meta = self.root / "aiter_meta"
        return meta if (meta / relative.partition("/")[0]).is_dir() else self.root

    def mentions(self, relative: str, pattern: str) -> bool:
        """Releases are told apart by what their code does, not by their numbers."""
        return _mentions(self.path(relative), pattern)

    def version(self) -> str:
        """The release where the tree records one, and a digest that changes when its kernels do."""
        digest = hashlib.sha256(b"".join(self._contents(_KERNEL_SOURCES).values()))
        stamp = self.path("aiter/_version.py")
        release = re.search(r"\d+\.\d+[\w.+]*", stamp.read_text()) if stamp.is_file() else None
        return f"{release[0] if release else 'source'} ({digest.hexdigest()[:10]})"

    def snapshot(self) -> dict[str, bytes]:
        """Every file that we read, for a coordinator on another machine."""
        return self._contents(_KERNEL_SOURCES + _CONFIGURATIONS)

    def _contents(self, patterns: tuple[str, ...]) -> dict[str, bytes]:
        return {
            str(path.relative_to(self._base(pattern))): path.read_bytes()
            for pattern in patterns
            for path in sorted(self._base(pattern).glob(pattern))
            if path.is_file() and path.suffix != ".pyc"
        }

    @property
    def pad_tokens(self) -> PadTokens:
        return _pad_tokens(self.path(MOE_OP))

    def reads_gfx(self, fmt: Format) -> bool:
        return self.mentions(GEMM_OP if fmt is GEMM else MOE_OP, r'"gfx",\s*"cu_num"')

    @property
    def forces_flydsl(self) -> bool:
        """Whether aiter swaps a CK or CKTile row for a FlyDSL pair unless AITER_FLYDSL_FORCE=0."""
        return self.mentions(MOE_OP, "AITER_FLYDSL_FORCE")

    @property
    def ck_gemm_by_name(self) -> bool:
        """Whether a CK GEMM row acts through its name, not through a shape map compiled from kernelId."""
        return self.mentions(GEMM_OP, r"kernelName=kernelName")

    def table_paths(self, fmt: Format) -> list[Path]:
        """The files that aiter reads while the format's variable is unset."""
        configs = self.path("aiter/configs")
        models = sorted(p for p in configs.glob(f"model_configs/*{fmt.stem}*.csv") if "untuned" not in p.name)
        return [path for path in (configs / fmt.file_name, *models) if path.is_file()]

    def shipped(self, fmt: Format) -> Table:
        """aiter's own rows."""
        return Table(fmt, tuple(row for path in self.table_paths(fmt) for row in read_table(path, fmt).rows)).fastest()


def merge_over_shipped(tables: list[Table], tree: AiterTree | None) -> Merged:
    """The one file to deploy. Naming a file hides aiter's own rows, so it has to carry them."""
    fmt = tables[0].format
    return merge_tables([*tables, tree.shipped(fmt)], tree.reads_gfx(fmt)) if tree else merge_tables(tables)


@cache
def _mentions(path: Path, pattern: str) -> bool:
    return path.is_file() and re.search(pattern, path.read_text(encoding="utf-8")) is not None


@cache
def _pad_tokens(path: Path) -> PadTokens:
    pad: PadTokens = load_definitions(path, ["get_padded_M"])["get_padded_M"]
    return pad

"""What can be wrong with the rows of the a4w4 table."""

from collections.abc import Iterator
from dataclasses import replace

from tuner.aiter.capabilities import A4W4_OP
from tuner.aiter.tree import AiterTree
from tuner.core.table import Row, Table
from tuner.ops.finding import RETUNE, Finding, unjudged
from tuner.ops.gemm.a4w4.native_families import AiterCk, is_asm, is_opus, listing_for
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.gemm.family import GemmKernel, family_on
from tuner.ops.gemm.rebuilding import Unbuilt
from tuner.support.csv_files import Cells

_SPLITTING_TILES = ("_256x256", "_128x512")  # for where no aiter is at hand to say


def mended(row: Row, tree: AiterTree | None) -> Cells:
    return {**row.cells, "splitK": "0"} if _ignores_split(row, tree) else row.cells


def _ignores_split(row: Row, tree: AiterTree | None) -> bool:
    name = row.cells.get("kernelName", "")
    if not is_asm(name) or row.cells.get("splitK", "0") == "0":
        return False
    kernel = _kernel(name, tree)
    return not (kernel.traits.splits if kernel else any(tile in name for tile in _SPLITTING_TILES))


def table_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    """Judges each kernel once in each layer. Only the need for a rebuild depends on M."""
    verdicts: dict[tuple[object, ...], tuple[list[Finding], bool]] = {}
    unbuilt = Unbuilt(tree)
    for row in table.rows:
        alike = (*row.key.shape.sizes[1:], *map(row.cells.get, ("gfx", "kernelName", "kernelId", "splitK")))
        if alike not in verdicts:
            name = row.cells["kernelName"]
            is_ck = bool(tree and row.key.gfx == "gfx950" and not is_asm(name) and _kernel(name, tree))
            verdicts[alike] = list(_row_findings(row, tree)), is_ck
        findings, is_ck = verdicts[alike]
        for finding in findings:
            yield replace(finding, origin=row.origin)
        if is_ck:
            unbuilt.note(row, family_on(AiterCk, tree, *row.key[:2]))
    yield from unbuilt.findings()


def _row_findings(row: Row, tree: AiterTree | None) -> Iterator[Finding]:
    shape, name, split = row.key.shape, row.cells["kernelName"], int(row.cells.get("splitK", 0))
    assert isinstance(shape, A4w4Shape)
    if not name:
        yield Finding(row.origin, "kernelName is blank, on which aiter raises AttributeError", RETUNE)
    if not name or row.key.gfx != "gfx950":
        return
    if is_opus(name):
        if tree and not tree.capabilities.code(A4W4_OP).mentions("opus_a4w4_"):
            yield Finding(row.origin, f"this aiter has no Opus a4w4 kernels, and takes {name} for a CK one", RETUNE)
        else:
            yield unjudged(row.origin, "Opus a4w4 kernels have no catalogue that we can read")
        return
    if tree and (unreadable := listing_for(name, tree).fault):
        yield unjudged(row.origin, f"a catalogue of a4w4 kernels cannot be read ({unreadable})")
    kernel = _kernel(name, tree)
    split_step = kernel.traits.k if kernel and split and not is_asm(name) else 1
    has_catalogue = tree and listing_for(name, tree).kernels
    if (has_catalogue and not kernel) or not (is_asm(name) or name.startswith("a4w4_")):
        yield Finding(row.origin, f"aiter has no kernel {name} for shuffled weights", RETUNE, lacks_kernel=True)
    elif _ignores_split(row, tree):
        yield Finding(row.origin, f"{name} ignores splitK = {split}", "write 0", is_error=False, is_fixable=True)
    elif not 0 <= split <= 16 or shape.k % (2**split * split_step):
        yield Finding(row.origin, f"K = {shape.k} does not divide into 2^{split} splits, so aiter raises", RETUNE)
    if fault := shape.fault():
        yield Finding(row.origin, fault, "delete the row", is_error=False)
    if is_asm(name) and "_128x512" in name and shape.n % 512:
        cause = f"aiter's own heuristic avoids the 128x512 kernel at N = {shape.n}"
        yield Finding(row.origin, cause, "run verify", is_error=False)
    goes_by_id = tree and not is_asm(name) and not family_on(AiterCk, tree, *row.key[:2]).goes_by_name
    if kernel and goes_by_id and row.cells.get("kernelId") != str(kernel.id):
        cause = "this aiter builds CK rows from kernelId, which names another kernel"
        yield Finding(row.origin, cause, f"write {kernel.id}")


def _kernel(name: str, tree: AiterTree | None) -> GemmKernel | None:
    return listing_for(name, tree).find(name) if tree else None

"""Where a row or a Triton file does more than choose a kernel: vLLM sends a whole layer elsewhere once it finds one.

This is read from vLLM 0.36.0: `_aiter_ops.py`, and `fp8/aiter.py` and `mxfp4/aiter.py` under
`model_executor/kernels/linear/`.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.table import Key, Table
from tuner.ops.family import FileFamily
from tuner.ops.registry import op_of

PROBED_BATCHES = (1, 2, 4, *range(8, 513, 8), 1024, 1536, *(2**power for power in range(11, 19)))


@dataclass(frozen=True)
class Switch:
    """This is a test by which vLLM chooses a layer's path, at every batch size, as it loads the model."""

    op: str
    path: str  # where the layer goes if the test holds
    batches: tuple[int, ...] = ()  # at which it looks for rows
    needs: Callable[[Iterable[object]], bool] = all  # of those
    family: str = ""  # whose file it looks for
    gfx: str = ""  # only on this architecture

    def is_on(self, key: Key, table: Table, tree: AiterTree | None, new_files: Collection[str] = ()) -> bool:
        """Tells whether the test holds for the key's layer. `new_files` are those that aiter is about to be given."""
        if self.op != key.shape.OP or self.gfx not in ("", key.gfx) or "torch.int8" in key.shape.values():
            return False
        for family in (family for family in op_of(key.shape).families if family.name == self.family):
            assert issubclass(family, FileFamily)
            name = family.config_name(key.shape, tree, key.gfx) if tree else ""
            if not (tree and (name in new_files or tree.path(f"{TRITON_CONFIGS}/{name}").is_file())):
                return False
        return self.needs(table.lookup(key.gfx, key.cu_num, key.shape.with_batch(m), tree) for m in self.batches)


SWITCHES = (
    Switch("a8w8_blockscale", "aiter's Triton GEMM", family="aiter_triton_a8w8_blockscale", gfx="gfx950"),
    Switch("a8w8_bpreshuffle", "aiter's a8w8_bpreshuffle", PROBED_BATCHES, any),
    Switch("a8w8", "aiter's a8w8", PROBED_BATCHES, any),
    Switch("a8w8", "aiter's Triton GEMM", family="aiter_triton_a8w8", gfx="gfx950"),
    Switch("a4w4", "aiter's a4w4", (1024, 8192), family="aiter_triton_afp4wfp4_preshuffle", gfx="gfx950"),
)


def moved(key: Key, before: Table, after: Table, tree: AiterTree | None, new_files: Collection[str] = ()) -> str:
    """Says how the key's layer would change its path, or nothing if it keeps it."""
    for switch in SWITCHES if key.gfx.startswith("gfx") else ():
        if (is_on := switch.is_on(key, after, tree, new_files)) != switch.is_on(key, before, tree):
            return (
                f"vLLM would move this layer {'to' if is_on else 'away from'} {switch.path} at every batch size, "
                "and its two paths were not raced"
            )
    return ""

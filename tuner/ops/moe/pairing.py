"""The choices that aiter launches as they stand, for one layer and its call."""

from collections.abc import Iterator
from itertools import product

from tuner.aiter.tree import AiterTree
from tuner.ops.family import Space, matches
from tuner.ops.moe.catalogue import moe_kernels
from tuner.ops.moe.catalogue.kernel import WHOLE, MoeKernel, MoeTypes
from tuner.ops.moe.choice import CKTILE, NO_KERNEL, Choice, is_replaced, shipped_choices, takes_cktile_path
from tuner.ops.moe.formats import SEPARATED
from tuner.ops.moe.shape import MoeShape

BLOCKS = (16, 32, 64, 128)


def can_follow(first: MoeKernel, second: MoeKernel) -> bool:
    """Tells whether the second stage reads what the first writes, and aiter has a path that calls the two."""
    if first.block_m != second.block_m:
        return False
    if first.kind == "mxmoe":
        return second.kind == "mxmoe" or (second.kind == "flydsl_layout" and f"_t{second.block_m}x" in second.name)
    if first.kind in ("ck", "asm"):
        return second.kind == "ck" or (first.kind, second.kind) == ("ck", "flydsl")
    if second.kind.endswith("_layout"):
        # Opus's first stage takes no output type, which aiter sets for FlyDSL's layout stage.
        return first.requantises and not first.splits and (first.kind, second.kind) != ("opus", "flydsl_layout")
    return second.kind != "mxmoe"


class LaunchableChoices:
    """Holds stage kernels and pairs them on demand, since the pairs run to tens of thousands."""

    def __init__(self, tree: AiterTree, has_flydsl: bool, types: MoeTypes, shape: MoeShape, space: Space) -> None:
        self._tree, self._has_flydsl, self._types, self._shape, self._space = tree, has_flydsl, types, shape, space
        self._catalogue = moe_kernels(tree, types)
        self._ksplits = sorted({int(count) if int(count) > 1 else 0 for count in space["ksplit"]})
        self._stages: dict[int, dict[str, MoeKernel]] = {WHOLE: {}, 1: {}, 2: {}}
        for kernel in self._catalogue.listed.values():
            if self._is_wanted(kernel.name, kernel.stage, kernel.block_m) and self._suits(kernel):
                self._stages[kernel.stage][kernel.name] = kernel
        shipped = shipped_choices(tree).get(types, {})
        # Nothing but aiter's own rows vouches for these: names that no list holds, and pairs outside our rules.
        self._borrowed = [c for c, shapes in shipped.items() if not self._is_listed(c) and self._may_borrow(c, shapes)]

    def choices(self) -> Iterator[Choice]:
        """Yields all but those of `cktile_choices`."""
        made = (self._whole(kernel) for kernel in self._stages[WHOLE].values())
        yield from filter(self._is_launched, made)
        for first, second in product(self._stages[1].values(), self._stages[2].values()):
            if can_follow(first, second):
                yield from filter(self._is_launched, self._paired(first, second))
        yield from self._borrowed

    def cktile_choices(self, token: int) -> list[Choice]:
        """Returns the path on which only ksplit counts. Its block_m is what aiter takes for this token count."""
        types, shape = self._types, self._shape
        if shape.inter_dim % 256 or (types.gfx != "gfx950" and types.a != "bf16"):  # it would read the wrong scales
            return []
        block_m = 32 if types.a == "fp8" else 16 if token < 2048 else 32 if token < 16384 else 64
        counts = [count for count in self._ksplits if not count or shape.model_dim % (256 * count) == 0]
        if types.activation == "swiglu":  # it splits separated weights at least in two, and interleaved ones never
            counts = [count for count in counts if not count or (count > 2 and shape.gate_mode == SEPARATED)]
        elif types.a == "fp8":
            return []
        choices = (Choice(block_m, count, CKTILE, CKTILE) for count in counts)
        return [choice for choice in choices if takes_cktile_path(choice, types) and not self._is_replaced(choice)]

    def holds(self, choice: Choice, token: int) -> bool:
        return self._is_listed(choice) or choice in self._borrowed or choice in self.cktile_choices(token)

    def _is_listed(self, choice: Choice) -> bool:
        if choice.is_one_stage:
            kernel = self._stages[WHOLE].get(choice.first)
            return kernel is not None and self._whole(kernel) == choice and self._is_launched(choice)
        first, second = self._stages[1].get(choice.first), self._stages[2].get(choice.second)
        if not (first and second and can_follow(first, second)):
            return False
        return choice in self._paired(first, second) and self._is_launched(choice)

    def _whole(self, kernel: MoeKernel) -> Choice:
        return Choice(kernel.block_m, 0, kernel.name, NO_KERNEL, True, kernel.xbf16, kernel.flat)

    def _paired(self, first: MoeKernel, second: MoeKernel) -> list[Choice]:
        counts = [0]
        if first.kind == "ck" and first.splits:  # FlyDSL has the count in its names
            counts = [count for count in self._ksplits if count and self._shape.model_dim % (128 * count) == 0]
        # Only CK's kernels for block scales take the hint.
        takes_nt = self._types.quant == "per_1x128" and "ck" in (first.kind, second.kind)
        hints = (0, 1) if takes_nt and self._tree.capabilities.moe.reads_nt else (0,)
        return [Choice(first.block_m, count, first.name, second.name, nt=nt) for count in counts for nt in hints]

    def _is_wanted(self, name: str, stage: int, block_m: int) -> bool:
        space = self._space
        if stage == WHOLE and not matches(NO_KERNEL, space["kernelName2"]):
            return False
        has_block = block_m in space["block_m"] or block_m not in BLOCKS
        return has_block and matches(name, space[f"kernelName{stage or 1}"])

    def _suits(self, kernel: MoeKernel) -> bool:
        if kernel.is_flydsl and not self._has_flydsl:
            return False
        return kernel.divides(self._shape) and not kernel.objection(self._shape) and self._suits_bias(kernel)

    def _suits_bias(self, kernel: MoeKernel) -> bool:
        """Spares the trials of large groups that are known to fail. Validation rejects the rest that drop a bias."""
        has_bias = self._shape.call.bias
        if (kernel.kind, kernel.stage) == ("mxmoe", 1):
            return has_bias == ("_bias" in kernel.name)
        if kernel.kind == "flydsl_layout" and has_bias:
            return not self._tree.capabilities.moe.flydsl_layout_drops_bias
        return not (has_bias and kernel.stage == 2 and kernel.kind.startswith("opus"))

    def _is_launched(self, choice: Choice) -> bool:
        if choice.ksplit not in self._ksplits or (self._shape.is_masked and choice.mask_fault):
            return False
        return not self._is_replaced(choice) and not takes_cktile_path(choice, self._types)

    def _is_replaced(self, choice: Choice) -> bool:
        return self._has_flydsl and is_replaced(choice, self._types, self._tree)

    def _may_borrow(self, choice: Choice, shipped_for: list[MoeShape]) -> bool:
        shape = self._shape
        if not self._is_launched(choice) or (choice.names_flydsl and not self._has_flydsl):
            return False
        if choice.ksplit and shape.model_dim % (128 * choice.ksplit):
            return False
        is_own = any((each.model_dim, each.inter_dim) == (shape.model_dim, shape.inter_dim) for each in shipped_for)
        for stage, name in zip((WHOLE,) if choice.is_one_stage else (1, 2), choice.names, strict=True):
            if not self._is_wanted(name, stage, choice.block_m) or self._catalogue.denies(name):
                return False
            kernel = self._catalogue.find(name)
            if kernel and (kernel.objection(shape) or not self._suits_bias(kernel)):
                return False
            if kernel and not (is_own or kernel.divides(shape)):
                return False
        return True

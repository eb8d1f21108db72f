"""What an aiter does, in each respect in which its releases differ.

Each answer is yes, no or unknown. It is what aiter was seen to do (`observing.py`), or else what its syntax tree says.
A private name can change at any time, so its absence is never a no. A no rests on what a table or a caller depends on:
a column, a library type, the prefix of a kernel's name, a variable or a public function.
"""

import ast
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tuner.aiter.syntax import Code, parameters

CONFIGS, MODEL_CONFIGS = "aiter/configs", "model_configs"
MOE_OP = "aiter/fused_moe.py"
A4W4_OP, BF16_OP, A8W8_OP = "aiter/ops/gemm_op_a4w4.py", "aiter/tuned_gemm.py", "aiter/ops/gemm_op_a8w8.py"
TRITON_GEMMS = "aiter/ops/triton/gemm/basic"
TRITON_KERNELS = "aiter/ops/triton/_triton_kernels/gemm/basic"
TRITON_CONFIG_READER = "aiter/ops/triton/utils/gemm_config_utils.py"
OPUS_MOE_LISTS = ("aiter/ops/opus/moe_stage2_a8w4_meta.py", "csrc/opus_moe/opus_moe_common.py")  # older, newer
A4W4_LOOKUP, BF16_LOOKUP, BLOCKSCALE_LOOKUP = "get_GEMM_config", "get_GEMM_A16W16_config", "get_CKGEMM_config"
MOE_LOOKUP, MOE_OPTIONS = "get_2stage_cfgs", ("gate_mode", "swiglu_limit")
_MOE_PARTS = "aiter/moev2/**/*.py"  # where later releases keep parts of `fused_moe`
FILES = (_MOE_PARTS, "aiter/jit/core.py", "aiter/aot/flydsl/*.py")  # that no operation lists
_SWITCHES = (
    *("AITER_FLYDSL_FORCE", "AITER_BF16_FP8_MOE_BOUND", "GPTOSS_SWIGLU_MXFP4_BF16_BOUND"),
    *("AITER_SITUV2_A8W4", "AITER_SITUV2_A4W4"),
)
_TRIED = "they are tried, and each trial shows whether aiter launches its kernel"
_KEYS_MAY_MISS = "our keys may not be those that aiter looks up; a launch command or a log gives the real ones"

Answer = bool | None


def table_patterns(stem: str, directory: str = CONFIGS) -> list[str]:
    """Returns the patterns of the files that aiter merges into one table."""
    return [f"{directory}/{stem}.csv", f"{directory}/{MODEL_CONFIGS}/*{stem}*.csv"]


@dataclass
class Answers:
    """These are the questions about one part of aiter, each in the words that follow "whether"."""

    observed: Mapping[str, bool]
    given: dict[str, Answer] = field(default_factory=dict)
    costs: dict[str, str] = field(default_factory=dict)

    def settle(self, question: str, read: Answer, assumed: bool, cost: str) -> bool:
        """Returns the answer to go by. Where it is unknown, that is `assumed`, which has this cost."""
        answer = self.given[question] = self.observed.get(question, read)
        if answer is None:
            self.costs[question] = cost
        return assumed if answer is None else answer

    def unknowns(self) -> list[str]:
        return [f"it is unknown whether {question}, so {cost}" for question, cost in self.costs.items()]


class Question:
    """These are the questions that `observing.py` asks too."""

    HAS_GFX = "{} tells rows apart by gfx".format
    LAUNCHES = "{} launches {} rows".format
    TAKES = "fused_moe takes {}".format
    LOWERS_TOPK = "fused_moe lowers topk in the key of a call with an expert mask"
    IGNORES_ACTIVATION = "fused_moe ignores the activation of a row"
    READS_TAGGED = "fused_moe reads rows that have a _tag"
    READS_NT = "fused_moe reads the column nt"


@dataclass(frozen=True, eq=False)
class GemmCapabilities:
    """Says what the native GEMMs of one of aiter's files do."""

    answers: Answers
    code: Code
    file: str
    shipped: Callable[[str], str]  # the text of aiter's own tables with a stem

    @cache  # noqa: B019 (it lasts as long as the process)
    def launches(self, op: str, libtype: str, stem: str) -> bool:
        """Tells whether the public op, or without one the whole file, has code for rows of this library type."""
        code = self.code.function(op) if op else self.code
        is_sole = op.endswith(("_CK", "_ASM"))  # these launch nothing else, and so do not look at libtype
        read = _answer(bool(code) if is_sole else libtype in code.strings, f",{libtype}," in self.shipped(stem))
        return self.answers.settle(Question.LAUNCHES(op or self.file, libtype), read, True, _TRIED)

    @cache  # noqa: B019 (it lasts as long as the process)
    def passes_name(self, module: str) -> bool:
        """Tells whether a CK module is given the kernel's name. If not, a compiled map of shapes picks it."""
        declared = [name for name, f in self.code.functions.items() if any(_holds(d, module) for d in f.decorator_list)]
        names = declared or [module.removeprefix("module_") + ending for ending in ("", "_ck")]
        calls = [call for name in names for call in self.code.calls(name)]
        read = any(keyword.arg == "kernelName" for call in calls for keyword in call.keywords) if calls else None
        cost = "the profiler has to show which kernel it runs for a row"
        return self.answers.settle(f"{module} finds its kernels by name", read, False, cost)

    @cache  # noqa: B019 (it lasts as long as the process)
    def passes_split(self, op: str) -> bool:
        code = Code(filter(None, [self.code.functions.get(op)]))
        read = _answer("splitK" in code.strings, "splitK" in self.code.function(op).strings or not code)
        return self.answers.settle(f"{op} passes splitK to CK kernels", read, True, "split kernels are tried too")


def _holds(expression: ast.expr, text: str) -> bool:
    return any(isinstance(node, ast.Constant) and node.value == text for node in ast.walk(expression))


@dataclass(frozen=True)
class TritonCapabilities:
    """Says what the Triton GEMMs do. A module is the name of a file among them."""

    imports_without_rocm: bool
    functions: frozenset[str]
    has_bound_of_one: bool  # whether a JSON file may name M_LEQ_1
    keys: Mapping[str, frozenset[str]]  # by module: the parameters of its kernels
    split_by_elements: frozenset[str]  # the modules that count K in elements when they split it, and not in bytes
    derive_split: Mapping[str, str]  # by module: the function with which its lookup adds the sizes of a split
    split_rule: Callable[..., Any] | None  # `get_splitk` of the FP4 GEMMs


@dataclass(frozen=True)
class MoeCapabilities:
    """Says what `fused_moe` does."""

    pad_tokens: Callable[[int], int] | None
    options: frozenset[str]  # of MOE_OPTIONS, those that it takes
    switches: frozenset[str]  # the variables that it reads
    activations: frozenset[str]
    bf16_bound: int | None  # the token count from which it quantises activations, where that is fixed
    lowers_masked_topk: bool  # it takes one column of a masked call for a spare slot, be there one or not
    ignores_activation: bool  # it looks rows up by an enum, which no text equals, and then by the rest of the key
    reads_tagged_rows: bool  # other than those tagged flydsl_fallback
    reads_nt: bool
    limits_situv2: bool  # with bf16 activations, it raises on a mask or biases
    has_flydsl: bool
    has_flydsl_first_stage: bool
    has_flydsl_int4: bool
    has_flydsl_mxfp8: bool
    has_flydsl_layout: bool
    flydsl_layout_drops_bias: bool
    has_mxmoe: bool
    has_cktile_second_stage: bool
    has_asm_xbf16: bool
    has_asm_flat: bool
    has_opus_first_stage: bool
    has_opus_second_stage: bool
    has_opus_layout: bool


class Capabilities:
    """This is all that we know of one aiter's behaviour. Each part is read when it is first asked for."""

    def __init__(
        self,
        texts: Callable[[str], Mapping[str, str]],
        defined: Callable[..., Any],
        observed: Mapping[str, bool],
    ) -> None:
        """`texts` returns the files that match a pattern, and `defined` a file's definition of a name, or raises."""
        self._texts, self._defined, self._observed = texts, defined, observed
        self._answers: dict[str, Answers] = {}
        self._code: dict[tuple[str, ...], Code] = {}
        self._gemms: dict[str, GemmCapabilities] = {}
        self._tables: dict[str, str] = {}
        self._has_gfx: dict[str, bool] = {}

    def all_answers(self, file: str) -> Answers:
        """Returns those about the code that reads a table, or about TRITON_GEMMS, with those that families asked."""
        if file != TRITON_GEMMS:
            self.is_keyed_by_gfx(file)
        if part := {TRITON_GEMMS: "triton", MOE_OP: "moe"}.get(file):
            getattr(self, part)
        return self.answers(file)

    def answers(self, file: str) -> Answers:
        return self._answers.setdefault(file, Answers(self._observed))

    def code(self, *patterns: str) -> Code:
        if patterns not in self._code:
            self._code[patterns] = Code.of(text for pattern in patterns for text in self._texts(pattern).values())
        return self._code[patterns]

    def _shipped(self, stem: str) -> str:
        if stem not in self._tables:
            texts = (text for pattern in table_patterns(stem) for text in self._texts(pattern).values())
            lines = (line for text in texts for line in text.splitlines(True))
            self._tables[stem] = "".join(line for line in lines if "flydsl_fallback" not in line)
        return self._tables[stem]

    def is_keyed_by_gfx(self, loader: str) -> bool:
        if loader not in self._has_gfx:
            code = self.code(loader, *[_MOE_PARTS] * (loader == MOE_OP))
            is_listed = any({"gfx", "cu_num"} <= set(columns) for columns in code.sequences())
            read = _answer(is_listed, "gfx" in code.strings or "cu_num" not in code.strings)
            cost = "other GPUs' rows that it could take for this one's are left out of deploy/"
            self._has_gfx[loader] = self.answers(loader).settle(Question.HAS_GFX(loader), read, False, cost)
        return self._has_gfx[loader]

    def has_lookup(self, loader: str, name: str) -> bool:
        """Tells whether a loader finds its rows by this function, and keeps them where we can make it forget them."""
        code = self.code(loader)
        read = _answer(
            name in {*code.functions, *code.names} and (loader != MOE_OP or "cfg_2stages" in code.names), True
        )
        return self.answers(loader).settle(f"{loader} finds rows by {name}", read, False, "its shapes are refused")

    def gemm(self, loader: str) -> GemmCapabilities:
        if loader not in self._gemms:
            self._gemms[loader] = GemmCapabilities(self.answers(loader), self.code(loader), loader, self._shipped)
        return self._gemms[loader]

    def builds_by_name(self, generator: str) -> bool:
        """Tells whether a CK module is built from the kernelName of each row, and not from its kernelId."""
        return "kernels_by_name" in self.code(generator).names

    def builds_every_kernel(self, generator: str) -> bool:
        """Tells whether a CK module is known to hold all its kernels, whatever the table."""
        return any(ast.unparse(call.func) == "runtime_kernels.update" for call in self.code(generator).each(ast.Call))

    @cache  # noqa: B019 (it lasts as long as the process)
    def refuses_empty_slices(self, launcher: str) -> bool:
        """Tells whether a launcher of ASM kernels is known to raise on them. The others use fewer slices instead."""
        return any(re.search(r"==\s*actual_(splitK|ksplit)", text) for text in self._texts(launcher).values())

    def compiles_ahead(self, compiler: str) -> bool:
        """Tells whether one of aiter's FlyDSL compilers takes single rows, as those that need no GPU do."""
        return {"parse_csv", "compile_one_config"} <= self.code(f"aiter/aot/flydsl/{compiler}.py").functions.keys()

    @cached_property
    def raises_on_duplicates(self) -> bool:
        """Tells whether it is known to, as it merges its tables. Older releases keep one of the rows."""
        return self.code("aiter/jit/core.py").mentions("duplicate shape entries")

    @cached_property
    def reads_fallback_rows(self) -> bool:
        """Tells whether it is known to launch rows tagged flydsl_fallback. Later releases drop them unread."""
        tests = self.code(MOE_OP, _MOE_PARTS).each(ast.Compare)
        return any(isinstance(test.ops[0], ast.Eq) and _holds(test, "flydsl_fallback") for test in tests)

    @cached_property
    def shuffles_int8_by_32(self) -> bool:
        return [32, 16] in self.code("csrc/ck_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_tune.py").sequences()

    @cached_property
    def triton(self) -> TritonCapabilities:
        settle, reader = self.answers(TRITON_GEMMS).settle, self.code(TRITON_CONFIG_READER)
        wrappers, kernels = (
            {Path(file).stem: Code.of([text]) for file, text in self._texts(f"{folder}/gemm_a*.py").items()}
            for folder in (TRITON_GEMMS, TRITON_KERNELS)
        )
        bounds = next((numbers for numbers in reader.sequences() if {16, 32, 64, 128} <= set(numbers)), None)
        has_one = 1 in bounds if bounds else None if reader else False
        split_rule = self._function(f"{TRITON_GEMMS}/gemm_afp4wfp4.py", "get_splitk")
        if "gemm_afp4wfp4" in wrappers and wrappers["gemm_afp4wfp4"].mentions("SPLITK_BLOCK_SIZE"):
            read = _answer(bool(split_rule), True)
            settle("get_splitk says how the FP4 Triton GEMMs split K", read, False, "they are tried without a split")
        splitters = [name for name, f in reader.functions.items() if "SPLITK_BLOCK_SIZE" in Code([f]).strings]
        return TritonCapabilities(
            imports_without_rocm="AITER_TRITON_ONLY" in self.code("aiter/__init__.py").strings,
            functions=frozenset(name for code in wrappers.values() for name in code.functions),
            has_bound_of_one=settle("a Triton file may name M_LEQ_1", has_one, False, "M = 1 gets no entry of its own"),
            keys={module: frozenset(node.arg for node in code.each(ast.arg)) for module, code in kernels.items()},
            split_by_elements=frozenset(module for module, code in wrappers.items() if _splits_elements(code)),
            derive_split={module: name for module, code in kernels.items() for name in splitters if name in code.names},
            split_rule=split_rule,
        )

    def _function(self, file: str, name: str) -> Callable[..., Any] | None:
        with suppress(Exception):  # it runs aiter's code
            function: Callable[..., Any] = self._defined(file, name)
            return function
        return None

    @cached_property
    def moe(self) -> MoeCapabilities:
        settle, own, code = self.answers(MOE_OP).settle, self.code(MOE_OP), self.code(MOE_OP, _MOE_PARTS)
        shipped = self._shipped("tuned_fmoe")
        is_elsewhere = "kernelName1" not in code.strings  # so that nothing which this code lacks is a no
        opus = self.code(*OPUS_MOE_LISTS)

        def backend(kernels: str, sign: bool, prefix: str, is_listed: bool = False) -> bool:
            read = _answer(sign, is_elsewhere or is_listed or prefix in shipped)
            return settle(f"fused_moe launches {kernels}", read, True, _TRIED)

        def among(names: tuple[str, ...], found: frozenset[str], words: str) -> frozenset[str]:
            answers = {name: _answer(name in found, is_elsewhere) for name in names}
            return frozenset(n for n in names if settle(f"fused_moe {words} {n}", answers[n], True, _KEYS_MAY_MISS))

        public = own.functions.get("fused_moe")
        takes = {name: name in parameters(public) for name in MOE_OPTIONS} if public else {}
        enums = (node.attr for node in code.each(ast.Attribute) if ast.unparse(node.value).endswith("ActivationType"))
        switches, activations = (
            among(_SWITCHES, code.strings, "reads"),
            among(("Swiglu", "Situv2"), frozenset(enums), "has"),
        )
        return MoeCapabilities(
            pad_tokens=self._padding(own),
            options=frozenset(
                name
                for name in MOE_OPTIONS
                if settle(Question.TAKES(name), takes.get(name), True, "it is passed where a call needs it")
            ),
            switches=switches,
            activations=activations,
            bf16_bound=None if "AITER_BF16_FP8_MOE_BOUND" in switches else self._bf16_bound(own),
            lowers_masked_topk=settle(Question.LOWERS_TOPK, _lowers_topk(own), False, _KEYS_MAY_MISS),
            ignores_activation=settle(
                Question.IGNORES_ACTIVATION,
                _ignores_activation(code),
                False,
                "a row may also serve a layer of the same sizes with another activation",
            ),
            reads_tagged_rows=settle(Question.READS_TAGGED, _reads_tagged(code), True, "check does not warn of them"),
            reads_nt=settle(
                Question.READS_NT, _answer("nt" in code.strings, is_elsewhere), True, "both values are tried"
            ),
            limits_situv2=code.mentions("expert-parallel masking"),  # else the trials find out
            has_flydsl=backend("FlyDSL kernels", code.mentions("flydsl_"), "flydsl_moe"),
            has_flydsl_first_stage=backend("FlyDSL's first stages", "flydsl_moe_stage1" in code.names, "flydsl_moe1_"),
            has_flydsl_int4=backend("FlyDSL's int4 kernels", "int4" in code.strings, "_wint4_"),
            has_flydsl_mxfp8=backend("FlyDSL's MXFP8 kernels", code.mentions("mxfp8"), "_afp8_wfp8_"),
            has_flydsl_layout=backend("FlyDSL's layout kernels", code.mentions("moe2_layout_"), "flydsl_moe2_layout_"),
            flydsl_layout_drops_bias=settle("FlyDSL's layout kernels drop a bias", _drops_bias(code), False, _TRIED),
            has_mxmoe=backend(
                "mxmoe kernels",
                code.mentions("mxfp4_kname"),
                "flydsl_mxmoe_",
                bool(self._texts("aiter/ops/flydsl/mxfp4_gemm1_kernels.py")),
            ),
            has_cktile_second_stage=backend("CKTile's second stages", "cktile_" in code.strings, ",cktile_a8w4"),
            has_asm_xbf16=backend("ASM kernels that take bf16", "xbf16" in code.strings, "blockscaleBf16"),
            has_asm_flat=backend("flat ASM kernels", "flat" in code.strings, ",flat,"),
            has_opus_first_stage=backend("Opus's first stages", "opus_moe1_" in code.strings, "opus_moe1_"),
            has_opus_second_stage=backend("Opus's second stages", code.mentions("opus_a8w4"), "opus_moe2_", bool(opus)),
            has_opus_layout=backend("Opus's layout kernels", opus.mentions("opus_moe2_layout_"), "opus_moe2_layout_"),
        )

    def _padding(self, code: Code) -> Callable[[int], int] | None:
        """Finds the function whose result is looked up as the token count."""
        firsts = (call.args[0] for call in code.calls(MOE_LOOKUP) if call.args)
        name = next((ast.unparse(first.func) for first in firsts if isinstance(first, ast.Call)), "get_padded_M")
        rule, works = self._function(MOE_OP, name), None
        with suppress(Exception):
            works = True if rule and min(rule(2**power) for power in range(20)) > 0 else None
        question = "we can follow how fused_moe pads a token count"
        return rule if self.answers(MOE_OP).settle(question, works, False, _KEYS_MAY_MISS) else None

    def _bf16_bound(self, code: Code) -> int | None:
        """Finds the number in `if M < 512: q_dtype_a = dtypes.bf16`."""
        chooses = (node.test for node in code.each(ast.If) if "bf16" in Code(node.body[:1]).names)
        tests = (test for test in Code(map(ast.Expr, chooses)).each(ast.Compare) if isinstance(test.ops[0], ast.Lt))
        limits = (v for test in tests for v in (test.comparators[0], *code.values_of(ast.unparse(test.comparators[0]))))
        bound = next((v.value for v in limits if isinstance(v, ast.Constant) and isinstance(v.value, int)), None)
        if "bf16" in code.names:
            question = "we can follow from which token count fused_moe quantises Swiglu's activations"
            self.answers(MOE_OP).settle(question, _answer(bool(bound), True), False, _KEYS_MAY_MISS)
        return bound


def _answer(has_sign: bool, is_doubtful: bool) -> Answer:
    return True if has_sign else None if is_doubtful else False


def _splits_elements(code: Code) -> bool:
    """Tells whether what `get_splitk` is given as K has been doubled."""
    sizes = (ast.unparse(call.args[0]) for call in code.calls("get_splitk") if call.args)
    return any(re.fullmatch(r"2 \* \w+|\w+ \* 2", ast.unparse(v)) for size in sizes for v in code.values_of(size))


def _lowers_topk(code: Code) -> Answer:
    lookup = code.function(MOE_LOOKUP)
    changes = list(lookup.values_of("topk"))
    is_lowered = any(isinstance(c, ast.BinOp) and isinstance(c.op, ast.Sub) for c in changes)
    subtractions = (node for node in lookup.each(ast.BinOp) if isinstance(node.op, ast.Sub))
    is_elsewhere = not {"kernelName1", "topk"} <= lookup.strings | lookup.names
    return _answer(
        is_lowered, is_elsewhere or bool(changes) or any(ast.unparse(node.left) == "topk" for node in subtractions)
    )


def _ignores_activation(code: Code) -> Answer:
    """A key that holds the activation as text matches rows. One that holds the enum reaches only a second table."""
    tests = (node for node in code.each(ast.If) if ast.unparse(node.test) == "config_file is not None")
    of_another_table = set(Code(statement for test in tests for statement in test.body).each(ast.Tuple))
    tuples = [set(map(ast.unparse, node.elts)) for node in code.each(ast.Tuple) if node not in of_another_table]
    if any("str(activation)" in cells for cells in tuples):
        return False
    return _answer(any({"activation", "str(q_type)"} <= cells for cells in tuples), True)


def _drops_bias(code: Code) -> Answer:
    """Looks for `stage2_has_bias=... and not is_layout`, where that variable tests the prefix of a name."""
    values = [keyword.value for keyword in code.each(ast.keyword) if keyword.arg == "stage2_has_bias"]
    if not values:
        return _answer(False, code.mentions("moe2_layout_"))
    denied = (n.operand for n in Code(map(ast.Expr, values)).each(ast.UnaryOp) if isinstance(n.op, ast.Not))
    return any("moe2_layout_" in ast.unparse(test) for name in denied for test in code.values_of(ast.unparse(name)))


def _reads_tagged(code: Code) -> Answer:
    tests = {ast.unparse(node).rpartition(")")[2] for node in code.each(ast.Compare) if _holds(node, "_tag")}
    return False if " == ''" in tests else _answer(" != 'flydsl_fallback'" in tests or not tests, True)

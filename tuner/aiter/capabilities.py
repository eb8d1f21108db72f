"""What an aiter does, in each respect in which its releases differ. They are told apart by code, not by number."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

MOE_OP = "aiter/fused_moe.py"
TRITON_GEMMS = "aiter/ops/triton/gemm/basic"
TRITON_KERNELS = "aiter/ops/triton/_triton_kernels/gemm/basic"
TRITON_CONFIG_READER = "aiter/ops/triton/utils/gemm_config_utils.py"
MOE_COMPILER = "aiter/aot/flydsl/moe.py"
OPUS_MOE_LISTS = ("aiter/ops/opus/moe_stage2_a8w4_meta.py", "csrc/opus_moe/opus_moe_common.py")  # older, newer
_A4W4_OP, _BF16_OP, _A8W8_OP = "aiter/ops/gemm_op_a4w4.py", "aiter/tuned_gemm.py", "aiter/ops/gemm_op_a8w8.py"


@dataclass(frozen=True)
class GemmDispatch:
    """Says what one of aiter's public GEMM ops does with a row."""

    exists: bool = False
    libtypes: frozenset[str] = frozenset()  # it has code for these, and perhaps for fewer
    passes_name: bool = False  # to its CK module. If not, a map of shapes that is compiled in picks the kernel.
    passes_split: bool = False


@dataclass(frozen=True)
class GemmCapabilities:
    """Says what the native GEMMs do. The sets of files hold paths in aiter's tree."""

    dispatch: Mapping[str, GemmDispatch]  # by the public op's name, or by its file where that has only one
    libtypes: Mapping[str, frozenset[str]]  # by file: those that it launches
    has_opus_a4w4: bool
    generators_by_name: frozenset[str]  # of CK modules. The others build a row from its kernelId.
    generators_of_all: frozenset[str]  # whose module holds every kernel, whatever the table
    launchers_refusing_empty_slices: frozenset[str]  # of ASM kernels. The others use fewer slices instead.
    shuffles_int8_by_32: bool


@dataclass(frozen=True)
class TritonCapabilities:
    """Says what the Triton GEMMs do. A module is the name of a file among them."""

    imports_without_rocm: bool
    functions: frozenset[str]
    has_bound_of_one: bool  # whether a JSON file may name M_LEQ_1
    keys: Mapping[str, frozenset[str]]  # by module: the parameters of its kernels
    split_by_elements: frozenset[str]  # the modules that count K in elements when they split it, and not in bytes
    derive_split: frozenset[str]  # the modules whose lookup adds the sizes of a split to a configuration


@dataclass(frozen=True)
class MoeCapabilities:
    """Says what `fused_moe` does."""

    options: frozenset[str]  # of gate_mode and swiglu_limit, those that it takes
    switches: frozenset[str]  # the variables that it reads
    activations: frozenset[str]
    bf16_bound: int | None  # the token count from which it quantises activations, where that is fixed
    lowers_masked_topk: bool  # it takes one column of a masked call for a spare slot, be there one or not
    ignores_activation: bool  # it looks rows up by an enum, which no text equals, and then by the rest of the key
    reads_tagged_rows: bool  # other than those tagged flydsl_fallback
    limits_situv2: bool  # with bf16 activations, it raises on a mask or biases
    has_flydsl: bool
    has_flydsl_first_stage: bool
    has_flydsl_int4: bool
    has_flydsl_mxfp8: bool
    has_flydsl_layout: bool
    flydsl_layout_drops_bias: bool
    compiles_flydsl_ahead: bool
    has_mxmoe: bool
    tests_mxmoe_shapes: bool  # by a function, and not only by the list that its sort kernels are built from
    has_cktile_second_stage: bool
    has_asm_xbf16: bool
    has_asm_flat: bool
    has_opus_first_stage: bool
    has_opus_second_stage: bool
    has_opus_layout: bool


@dataclass(frozen=True)
class Capabilities:
    """This is all that we know of one aiter's behaviour."""

    keyed_by_gfx: frozenset[str]  # the files whose tables have gfx in their key
    raises_on_duplicates: bool  # as it merges its tables. Older releases keep one of the rows.
    gemm: GemmCapabilities
    triton: TritonCapabilities
    moe: MoeCapabilities


Texts = Callable[[str], Mapping[str, str]]  # from a pattern to the text of each file that it matches, by its path


def read_capabilities(texts: Texts) -> Capabilities:
    """Searches aiter's source for the signs of each."""
    loaders = {file: _text(texts, file) for file in (_A4W4_OP, _BF16_OP, _A8W8_OP, MOE_OP)}
    return Capabilities(
        keyed_by_gfx=_matching(loaders, r'"gfx",\s*"cu_num"'),
        raises_on_duplicates="duplicate shape entries" in _text(texts, "aiter/jit/core.py"),
        gemm=_gemm(texts, loaders),
        triton=_triton(texts),
        moe=_moe(texts, loaders[MOE_OP]),
    )


def _gemm(texts: Texts, loaders: Mapping[str, str]) -> GemmCapabilities:
    lines = loaders[_A8W8_OP].splitlines()
    functions = (node for node in reversed(ast.parse(loaders[_A8W8_OP]).body) if isinstance(node, ast.FunctionDef))
    ops = {node.name: "\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in functions}
    generators = texts("csrc/ck*_gemm_a8w8*/gen_instances*.py")
    launches = r'libtype\W+== "(\w+)"|"(\w+)": \w+_gemm'
    return GemmCapabilities(
        dispatch={
            name: GemmDispatch(bool(code), _all(r'"(\w+)"', code), "kernelName=kernelName" in code, "splitK" in code)
            for name, code in {**ops, **loaders}.items()
        },
        libtypes={file: frozenset(map("".join, re.findall(launches, text))) for file, text in loaders.items()},
        has_opus_a4w4="opus_a4w4_" in loaders[_A4W4_OP],
        generators_by_name=_matching(generators, "kernels_by_name="),
        generators_of_all=_matching(generators, r"runtime_kernels\.update\("),
        launchers_refusing_empty_slices=_matching(texts("csrc/py_itfs_cu/asm*a8w8*.cu"), "== actual_(splitK|ksplit)"),
        shuffles_int8_by_32="layout=(32, 16)"
        in _text(texts, "csrc/ck_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_tune.py"),
    )


def _triton(texts: Texts) -> TritonCapabilities:
    wrappers, kernels = (
        {Path(file).stem: text for file, text in texts(f"{folder}/*.py").items()}
        for folder in (TRITON_GEMMS, TRITON_KERNELS)
    )
    return TritonCapabilities(
        imports_without_rocm="AITER_TRITON_ONLY" in _text(texts, "aiter/__init__.py"),
        functions=_all(r"def (\w+)\(", "".join(wrappers.values())),
        has_bound_of_one="STANDARD_M_BOUNDS = (1," in _text(texts, TRITON_CONFIG_READER),
        keys={module: _all(r"\b(\w+): ", text) for module, text in kernels.items()},
        split_by_elements=_matching(wrappers, r"get_splitk\(\s*K_elems"),
        derive_split=_matching(kernels, r"return compute_splitk_params\("),
    )


def _moe(texts: Texts, code: str) -> MoeCapabilities:
    bound = re.search(r"bf16_fp8_bound = (\d+)", code)
    opus_list = _text(texts, OPUS_MOE_LISTS[0]) or _text(texts, OPUS_MOE_LISTS[1])
    return MoeCapabilities(
        options=_all("gate_mode|swiglu_limit", code),
        switches=_all(r"\b(?:AITER|GPTOSS)_\w+", code),
        activations=_all(r"ActivationType\.(\w+)", code),
        bf16_bound=int(bound[1]) if bound else None,
        lowers_masked_topk=bool(re.search(r"\btopk\s*-=.*\bis_ep\b", code)),
        ignores_activation="__ignore__" in code and "str(activation)" not in code,
        reads_tagged_rows='!= "flydsl_fallback"' in code,
        limits_situv2="expert-parallel masking" in code,
        has_flydsl="flydsl_" in code,
        has_flydsl_first_stage="_flydsl_stage1_wrapper" in code,
        has_flydsl_int4="a16wi4" in code,
        has_flydsl_mxfp8="mxfp8" in code,
        has_flydsl_layout="flydsl_moe2_layout_" in code,
        flydsl_layout_drops_bias="is_flydsl2 and not is_flydsl2_layout" in code,
        compiles_flydsl_ahead="def compile_one_config" in _text(texts, MOE_COMPILER),
        has_mxmoe="_is_mxfp4_kname" in code,
        tests_mxmoe_shapes="is_mxfp4_moe_shape_supported" in code,
        has_cktile_second_stage="is_cktile2" in code,
        has_asm_xbf16="xbf16" in code,
        has_asm_flat='"flat"' in code,
        has_opus_first_stage="opus_moe1_" in code,
        has_opus_second_stage="is_opus_a8w4_stage2_kernel" in code,
        has_opus_layout="opus_moe2_layout_" in opus_list,
    )


def _text(texts: Texts, file: str) -> str:
    return texts(file).get(file, "")


def _all(pattern: str, text: str) -> frozenset[str]:
    return frozenset(re.findall(pattern, text))


def _matching(texts: Mapping[str, str], pattern: str) -> frozenset[str]:
    return frozenset(name for name, text in texts.items() if re.search(pattern, text))

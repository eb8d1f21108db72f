"""The marks by which aiter's tables are told apart, and those of the tables that we do not handle."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class TableKind:
    name: str
    variable: str
    stem: str
    sizes: tuple[str, ...]
    columns: tuple[str, ...] = ()  # the others that it can have and a table with the same sizes may not
    kernel_pattern: str = ""
    kernel_columns: tuple[str, ...] = ("kernelName",)


_GEMM = ("M", "N", "K")
_BATCHED = ("B", *_GEMM)
_MOE = ("token", "model_dim", "inter_dim", "expert", "topk")
_MOE_TYPES = ("act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1")

UNHANDLED = (
    TableKind(
        "batched a8w8", "AITER_CONFIG_A8W8_BATCHED_GEMM", "a8w8_tuned_batched_gemm", _BATCHED, (), "^a8w8_batched"
    ),
    TableKind(
        "batched bf16", "AITER_CONFIG_BF16_BATCHED_GEMM", "bf16_tuned_batched_gemm", _BATCHED, (), "^bf16_batched"
    ),
    TableKind(
        "batched mxscale",
        "AITER_CONFIG_BATCHED_GEMM_A8W8_BLOCKSCALE_MXSCALE",
        "batched_gemm_a8w8_blockscale_mxscale",
        _BATCHED,
        (),
        "^opus_bmm",
    ),
    TableKind("one that aiter no longer reads", "", "asm_a8w8_gemm", _GEMM),
    TableKind("linear attention", "", "chunk_gdn", ("K", "V", "BT")),
    TableKind(
        "grouped MoE",
        "AITER_CONFIG_GROUPED_FMOE",
        "tuned_grouped_fmoe",
        _MOE,
        (*_MOE_TYPES, "max_m", "num_buffer_stage2"),
        r"^grouped_gemm\d",
        ("kernelName1", "kernelName2"),
    ),
    TableKind("fhmoe", "AITER_CONFIG_FHMOE", "tuned_fhmoe", _MOE, (*_MOE_TYPES, "shared_expert_id")),
)
# Key columns of other tables, which some of aiter's own lists for these carry and its lookup ignores.
STRAY_COLUMNS = {"a8w8_blockscale_bpreshuffle": ("q_dtype_w",)}
# Stands for every table that aiter has gained since this release.
NEWER = TableKind(
    "a kind newer than this aiter-tuner",
    "",
    "",
    (),
    (),
    r"^(opus_|flydsl_)?a(?!4w4|8w8)\d+w\d+_|mxscale_bpreshuffle|f6gemm",
)
# In a file's name, these cast doubt on the name of an operation beside them: fp8_vs_bf16.csv.
TYPE_WORDS = r"(?:mx|nv)?(?:fp|int)\d+|a\d+w\d+|w\d+a\d+|[a-z]*(?:scale|shuffle|block|batched|grouped)[a-z]*"
_NEWER_NAME = re.compile(r"(?=.*gemm).*(a(?!4w4)\d+w\d+|mxscale|mxfp8|batched|grouped)")


def is_newer_name(file_name: str) -> bool:
    """Tells whether a name without a known stem is made as aiter makes those of its other GEMM tables."""
    return "tuned" in file_name and _NEWER_NAME.match(file_name) is not None

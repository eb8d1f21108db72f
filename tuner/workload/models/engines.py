"""What vLLM, SGLang and ATOM do with each kind of layer, with their default settings.

This is a guess, read from vLLM 0.36.0, SGLang 1.0.1 and ATOM at ffdf3bb5d. It serves only where the engine itself
cannot be asked, and `tests/engines/test_rules.py` holds it against the first two.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum

from tuner.core.layers import MXFP4_KINDS, Experts, Layer, Linear, Phase, Quant
from tuner.core.machine import Device
from tuner.core.shape import next_power_of_two, round_up
from tuner.quant.sizes import fp8_of

LARGEST_DECODE = 512  # every engine's largest graph
_Test = Callable[[Linear, int, Device], bool]


class Engine(str, Enum):
    VLLM = "vllm"
    SGLANG = "sglang"
    ATOM = "atom"


@dataclass(frozen=True)
class EngineRoute:
    """Says where dense layers of one format go: to an operation, or else to the engine's `own` kernel."""

    quant: Quant
    op: str = ""
    own: str = ""
    via_triton: bool = False  # to aiter's Triton GEMM for that operation, which reads a JSON file and no table
    triton_family: str = ""  # where the operation has several
    gfx: str = ""  # only on this device
    when: _Test | None = None  # only for these layers and batch sizes
    n_multiple: int = 1
    guess: _Test | None = None  # set where it depends on what aiter has tuned: for when no aiter is at hand


@dataclass(frozen=True)
class Rules:
    label: str
    routes: tuple[EngineRoute, ...]  # the first that fits decides
    graph_sizes: tuple[int, ...]  # to which it pads a decode batch
    expert_multiples: Mapping[Quant, int]  # to which it pads the experts' width, and for MXFP4 their model_dim
    expert_multiple_by_model: Mapping[str, int]  # in place of the above, for MXFP4
    pad_step: int  # to which it rounds down the pads that it tells aiter of
    own_code: Mapping[str, str]  # by model type: a pattern for the parts that these rules do not describe
    # These two go by the checkpoint's quant_method and a layer's format in it.
    formats: Mapping[tuple[str, Quant], Quant]  # in which it runs such a layer, where that is another
    expert_changes: Mapping[tuple[str, Quant], Callable[[Experts], Experts]]
    own_experts: Collection[Quant]  # for which it does not call fused_moe
    interleaves: bool  # weight-only MXFP4 experts
    fuses_shared: bool  # into the routed experts, where both have one format
    never_fused: Collection[str]  # model types
    adds_spare_slot: bool  # when it fuses under expert parallelism
    fuses_indexer: bool  # its keys with its weights, in bf16
    routes_shared: bool  # whether the gate of a shared expert is a row of the router
    switch: str  # what makes it use aiter at all
    steps: Mapping[str, str]  # by operation: what else its results need

    def routed(
        self, layer: Layer, batch: int, device: Device, is_tuned: Callable[[Linear], bool] | None = None
    ) -> Layer:
        """Returns the layer as it is called for this batch, or with the reason why no table is read for it.

        `is_tuned` tells whether aiter has the rows or the file on which the engine would send a layer that way.
        """
        if layer.reason:
            return layer
        if isinstance(layer, Experts):
            if layer.quant in self.own_experts or (layer.quant in MXFP4_KINDS and device.gfx != "gfx950"):
                cause = f"{self.label} does not call aiter's fused_moe for {layer.quant.value} on {device.gfx}"
                return replace(layer, reason=cause)
            return replace(layer, fp8=fp8_of(device.gfx))
        for route in self.routes:
            fits = route.quant is layer.quant and route.gfx in ("", device.gfx)
            if fits and (route.when is None or route.when(layer, batch, device)):
                if route.own:
                    return replace(layer, reason=f"{self.label} runs {route.own}")
                dtype = {Quant.BF16: layer.dtype, Quant.INT8: "int8"}.get(layer.quant, fp8_of(device.gfx))
                n = round_up(layer.n, route.n_multiple)
                routed = replace(layer, n=n, dtype=dtype, op=route.op)
                routed = replace(routed, via_triton=route.via_triton, triton_family=route.triton_family)
                if not route.guess or (is_tuned(routed) if is_tuned else route.guess(layer, batch, device)):
                    return routed
        cause = f"{self.label} reads none of aiter's tables for {layer.quant.value} on {device.gfx}"
        return replace(layer, reason=cause)


def _among(*sizes: tuple[int, int]) -> _Test:
    return lambda layer, batch, device: (layer.n, layer.k) in sizes


def _is_vllm_skinny(layer: Linear, batch: int, device: Device) -> bool:
    return (batch <= 5 and layer.n > 8 and layer.k % 8 == 0) or (batch == 1 and layer.n % 4 == 0 and layer.k <= 8192)


def _is_vllm_split_k(layer: Linear, batch: int, device: Device) -> bool:
    """Tells whether all the tiles of 64 x 512 weights get a CU at once, and the partial sums fit the workspace."""
    if not (10 <= batch <= 128 and layer.k > 512 and layer.k % 8 == 0 and layer.n % 16 == 0):
        return False
    rows, slices = next_power_of_two(batch), round_up(layer.k, 512) // 512
    cus = round_up(layer.n, 64) // 64 * slices * min(rows // 16, 4)
    return cus <= device.cu_num and rows * layer.n * slices <= 12 * 2**17


def _is_vllm_triton_bf16(layer: Linear, batch: int, device: Device) -> bool:
    gpt_oss = ((5120, 2880), (2880, 4096), (128, 2880), (640, 2880), (2880, 512))
    return (layer.n, layer.k) in gpt_oss and (batch <= 2048 or layer.n <= 512)


def _is_sglang_triton_bf16(layer: Linear, batch: int, device: Device) -> bool:
    return layer.dtype == "bfloat16" and layer.k <= 2048 and batch <= (512 if layer.k <= 512 else 64)


def _by_token(layer: Experts) -> Experts:
    return replace(layer, quant=Quant.FP8_CHANNEL)


def _sglang_own_fp8(layer: Experts) -> Experts:
    return replace(layer, reason="SGLang runs its own Triton kernel for this checkpoint's per-tensor FP8")


def _sglang_quark_w4a8(layer: Experts) -> Experts:
    """It gives aiter Swiglu and biases whatever the model has, and names the layout only along with a clamp."""
    return replace(layer, activation="Swiglu", bias=True, quant=Quant.MXFP4_WEIGHTS, is_interleaved=bool(layer.limit))


_TRITON_FP8 = (
    *((512, 7168), (2112, 7168), (3072, 1536), (4096, 7168), (4608, 7168), (7168, 256), (7168, 2048)),
    *((1024, 8192), (8192, 1024), (8192, 32768), (32768, 8192), (7168, 16384), (16384, 1536)),
)
_VLLM_TRITON_FP8 = (*_TRITON_FP8, (24576, 1536), (32768, 512), (36864, 7168), (7168, 18432))  # aiter v0.1.20's files
_SGLANG_TRITON_FP8 = (*_TRITON_FP8, (7168, 2304))
_MXFP4_MULTIPLES = dict.fromkeys(MXFP4_KINDS, 256)
_TRITON_MXFP4 = EngineRoute(Quant.MXFP4, "a4w4", via_triton=True, triton_family="aiter_triton_afp4wfp4", gfx="gfx950")
_ALL_OWN = {"deepseek_v4": "", "kimi_linear": ""}
_INSTALL = "which read no table: start the server with `aiter-tuner run`, or use `install-triton`"

# From vllm/: envs.py, _aiter_ops.py, config/vllm.py, and under model_executor/: layers/utils.py,
# kernels/linear/scaled_mm/aiter.py, layers/fused_moe/oracle/mxfp4.py and models/deepseek_v2.py.
_VLLM = Rules(
    label="vLLM",
    routes=(
        EngineRoute(Quant.BF16, own="its own split-K kernel at 10 to 128 tokens", gfx="gfx950", when=_is_vllm_split_k),
        EngineRoute(Quant.BF16, "bf16", via_triton=True, gfx="gfx950", when=_is_vllm_triton_bf16),
        EngineRoute(Quant.BF16, own="its own skinny kernel up to 5 tokens", gfx="gfx950", when=_is_vllm_skinny),
        EngineRoute(Quant.BF16, "bf16", gfx="gfx950"),
        EngineRoute(Quant.FP8, "a8w8_blockscale", via_triton=True, gfx="gfx950", guess=_among(*_VLLM_TRITON_FP8)),
        EngineRoute(Quant.FP8, "a8w8_blockscale"),
        EngineRoute(
            Quant.FP8_CHANNEL,
            "a8w8_bpreshuffle",
            when=lambda layer, *_: layer.n % 16 == layer.k % 16 == 0,
            guess=lambda *_: True,
        ),
        EngineRoute(Quant.FP8_CHANNEL, "a8w8", guess=lambda *_: True),
        EngineRoute(Quant.FP8_CHANNEL, own="torch's GEMM, since aiter has no row for it at any batch size"),
        EngineRoute(Quant.INT8, "a8w8"),
        EngineRoute(Quant.MXFP4, "a4w4", gfx="gfx950", guess=lambda *_: False),
        _TRITON_MXFP4,
    ),
    graph_sizes=(1, 2, 4, *range(8, 256, 8), *range(256, LARGEST_DECODE + 1, 16)),
    expert_multiples=_MXFP4_MULTIPLES,
    expert_multiple_by_model={},
    pad_step=128,
    own_code={**_ALL_OWN, "minimax_m3": "", "minimax_m2": "router", "glm_moe_dsa": "router"},
    formats={},
    expert_changes={},
    own_experts=(Quant.INT4, Quant.INT8),
    interleaves=True,
    fuses_shared=False,
    never_fused=(),
    adds_spare_slot=True,
    fuses_indexer=True,
    routes_shared=False,
    switch="VLLM_ROCM_USE_AITER=1",
    steps={
        "a4w4": f"MXFP4 layers that aiter has not tuned for its a4w4 op go to its Triton GEMMs, {_INSTALL}",
        "a8w8_blockscale": f"on gfx950, block FP8 layers that aiter has a file for go to its Triton GEMMs, {_INSTALL}",
        "bf16": "only recent releases read the bf16 table, and only on gfx950",
        "fmoe": "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=1 changes the MoE key; tune for it with --shared-experts N",
    },
)

# From python/sglang/srt/: environ.py, server_args.py, models/deepseek_v2.py, and under layers/: logits_processor.py,
# moe/utils.py and quantization/.
_SGLANG = Rules(
    label="SGLang",
    routes=(
        EngineRoute(Quant.BF16, own="torch.matmul", when=lambda layer, *_: layer.phase is Phase.DECODE),
        EngineRoute(Quant.BF16, "bf16", via_triton=True, gfx="gfx950", when=_is_sglang_triton_bf16),
        EngineRoute(Quant.BF16, "bf16"),
        EngineRoute(Quant.FP8, "a8w8_blockscale", via_triton=True, gfx="gfx950", when=_among(*_SGLANG_TRITON_FP8)),
        EngineRoute(Quant.FP8, "a8w8_blockscale_bpreshuffle"),
        EngineRoute(Quant.FP8_CHANNEL, "a8w8_bpreshuffle"),
        _TRITON_MXFP4,
    ),
    graph_sizes=(1, 2, 4, 8, 12, *range(16, 256, 8), *range(256, LARGEST_DECODE + 1, 16)),
    expert_multiples={**_MXFP4_MULTIPLES, Quant.FP8: 128},
    expert_multiple_by_model={},
    pad_step=1,
    own_code={
        **_ALL_OWN,
        **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), "attention"),
        "minimax_m2": "router|the experts",
        "llama4_text": "the experts",
    },
    formats={},
    expert_changes={
        **{(method, Quant.FP8_TENSOR): _by_token for method in ("fp8", "dynamic fp8", "")},
        **{(method, Quant.FP8_TENSOR): _sglang_own_fp8 for method in ("quark", "compressed-tensors", "modelopt")},
        ("quark", Quant.MXFP4_FP8): _sglang_quark_w4a8,
    },
    own_experts=(Quant.INT4, Quant.INT8),
    interleaves=True,
    fuses_shared=True,
    never_fused=("deepseek_v32", "llama4_text", "nemotron_h"),
    adds_spare_slot=False,
    fuses_indexer=False,
    routes_shared=False,
    switch="SGLANG_USE_AITER=1",
    steps={
        "a4w4": f"MXFP4 layers go to aiter's Triton GEMMs, {_INSTALL}",
        "a8w8_blockscale": f"on gfx950, 14 block FP8 sizes go to aiter's Triton GEMMs, {_INSTALL}",
        "a8w8_blockscale_bpreshuffle": "the preshuffled block FP8 table is read only with ROCm 7.2 or later",
    },
)

# From atom/: quant_spec.py, model_engine/arg_utils.py, model_ops/{linear,moe,topK,embed_head}.py and models/.
_ATOM = Rules(
    label="ATOM",
    routes=(
        EngineRoute(Quant.BF16, "bf16"),
        EngineRoute(Quant.FP8, "a8w8_blockscale_bpreshuffle"),
        EngineRoute(Quant.FP8_CHANNEL, "a8w8_bpreshuffle", n_multiple=128),
        EngineRoute(Quant.FP8_TENSOR, "bf16"),
        EngineRoute(Quant.INT8, "a8w8"),
        EngineRoute(Quant.MXFP4, "a4w4", gfx="gfx950"),
    ),
    graph_sizes=(1, 2, 4, 8, 16, 32, 48, 64, 128, 256, LARGEST_DECODE),
    expert_multiples={**_MXFP4_MULTIPLES, Quant.MXFP8: 256},
    expert_multiple_by_model={"deepseek_v4": 128, "kimi_linear": 128},
    pad_step=1,
    own_code={},
    formats={
        ("quark", Quant.MXFP4_FP8): Quant.MXFP4,  # it reads only what Quark says of the weights
        ("quark", Quant.MXFP4_WEIGHTS): Quant.MXFP4,
        ("dynamic fp8", Quant.FP8_TENSOR): Quant.FP8_CHANNEL,
        ("fbgemm_fp8", Quant.FP8_CHANNEL): Quant.FP8_TENSOR,
    },
    expert_changes={},
    own_experts=(Quant.INT4, Quant.INT8),
    interleaves=False,
    fuses_shared=True,
    never_fused=("kimi_linear", "llama4_text", "nemotron_h"),
    adds_spare_slot=True,
    fuses_indexer=True,
    routes_shared=True,
    switch="",
    steps={
        "a4w4": "leave ATOM_USE_TRITON_GEMM unset, or the a4w4 table is not read",
        "a8w8_blockscale": "the plain block FP8 table is read only with ATOM_FP8_BLOCKSCALE_WEIGHT_PRESHUFFLE=0",
    },
)

RULES = {Engine.VLLM: _VLLM, Engine.SGLANG: _SGLANG, Engine.ATOM: _ATOM}

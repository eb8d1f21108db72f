"""A whole model: each engine's layers, and how often each runs in a step."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tuner.core.layers import Layer, Phase, Quant
from tuner.core.shape import round_up
from tuner.support.errors import InputError
from tuner.workload.models import feed_forward
from tuner.workload.models.attention import attention
from tuner.workload.models.block import Block
from tuner.workload.models.config import Config, Serving, Unknown
from tuner.workload.models.engines import RULES, Engine
from tuner.workload.models.quantisation import Quantisation

_MOST_BLOCKS = 1000
_BY_BLOCK = (
    "layers_block_type",
    "layer_types",
    "mlp_layer_types",
    "moe_layer_freq",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
)
_PERIODS = ("full_attention_interval", "decoder_sparse_step", "interleave_moe_layer_step")
_DRAFT_BLOCKS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "mtp_layers_block_type")
_ASK = "To have the engine asked, give its launch command after --"
_OWN_CODE = "{} has code of its own for this model, which only its launch command (after --) can show"
_FP8_EXPERTS = (
    "its experts are MXFP4 with FP8 activations, which aiter uses at every size only with AITER_BF16_FP8_MOE_BOUND=0 "
    "(ATOM also needs ATOM_MOE_GU_ITLV=1). The keys follow this shell's variables, so set the server's here too"
)


@dataclass(frozen=True)
class Model:
    path: Path
    name: str
    layers: dict[Engine, Counter[Layer]]  # in the order of their first use
    notes: list[str]
    warnings: list[str]  # about layers that are missing, or may be wrong
    architecture: str = ""


def _head(block: Block) -> Iterator[Layer]:
    """It sees only the last token of a prompt, and so only decode sizes."""
    if block.index == 0 and (words := block.config.get("vocab_size")):
        yield block.plain("lm_head", block.share(round_up(words, 64), "vocab_size"), block.hidden, phase=Phase.DECODE)


@dataclass(frozen=True)
class _Part:
    label: str
    read: Callable[[Block], Iterator[Layer]]
    fields: str  # matches the names of the fields that would bear on it


_ATTENTION = _Part("attention", attention, "head|attn|attention|lora|^(q|k|v|qk|kv|o)_|kv_")
_MLP = _Part("the dense MLP", feed_forward.mlp, "^(?!.*(expert|moe|shared)).*(intermediate|ffn|mlp)")
_ROUTER = _Part("the router", feed_forward.around_experts, "router|latent")
_SHARED = _Part("the shared experts", feed_forward.shared_experts, "expert|moe|shared(?!_layers)")
_EXPERTS = _Part("the experts", feed_forward.experts, "expert|moe|latent|shared(?!_layers)")
_HEAD = _Part("the head", _head, "^vocab|^lm_head")
_PARTS = (_ATTENTION, _MLP, _ROUTER, _SHARED, _EXPERTS, _HEAD)


def read_model(path: Path, serving: Serving) -> Model:
    """Returns the layers that we are sure of. `path` is a config.json, or its directory."""
    path = path / "config.json" if path.is_dir() else path
    config = Config.read(path)
    try:
        if not config.get("hidden_size"):
            raise ValueError(
                "it has no hidden_size, so it is not the config.json of a transformer that we know. "
                "Name the model's directory, or give the launch command after --"
            )
        quantisation = Quantisation(path, config, serving.quant)
        layers, warnings = _layers(config, quantisation, serving)
        notes = _notes(config, quantisation, serving, layers)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not any(layers.values()):
        raise InputError(f"{path}: none of its layers can be read: {'; '.join(warnings)}. {_ASK}")
    return Model(path, model_name(path), layers, notes, warnings, config.architecture)


def model_name(path: Path) -> str:
    """Returns what to call the model: after its file, its directory, or its entry in Hugging Face's cache."""
    path = path.absolute() / "config.json" if path.is_dir() else path.absolute()
    if path.stem != "config":
        return re.sub(r"[._-]config$", "", path.stem)
    cached = (part.rpartition("--")[2] for part in path.parts if part.startswith("models--"))
    return next(cached, path.parent.resolve().name)


def _layers(
    config: Config, quantisation: Quantisation, serving: Serving
) -> tuple[dict[Engine, Counter[Layer]], list[str]]:
    found: list[tuple[Engine, _Part, Layer]] = []
    missing: dict[str, dict[str, None]] = {}  # the parts, by cause
    for engine in serving.engines:
        for index in range(_block_count(config)):
            block = Block(config, quantisation, serving, RULES[engine], index)
            for part in _PARTS:
                try:
                    if re.search(RULES[engine].own_code.get(block.model_type, "^$"), part.label):
                        raise Unknown(_OWN_CODE.format(RULES[engine].label))
                    found.extend((engine, part, layer) for layer in part.read(block))  # those before a failure stay
                except Unknown as cause:
                    missing.setdefault(str(cause), {})[part.label] = None

    present, doubtful, warnings = {part for _, part, _ in found}, set(), []
    for field in config.unread():
        affected = [part for part in _PARTS if part in present and re.search(part.fields, field)]
        if field == "block_configs":  # each block has sizes of its own
            affected = [part for part in _PARTS if part in present and part is not _HEAD]
        if affected:
            missing[f"we do not know the field {field[:60]}"] = dict.fromkeys(part.label for part in affected)
            doubtful.update(affected)
        elif not any(re.search(part.fields, field) for part in _PARTS):
            warnings.append(
                f"we do not know the field {field[:60]}, so any layer that it adds or changes is not covered"
            )
    warnings += [f"{cause}, so layers of {' and '.join(parts)} are left out" for cause, parts in missing.items()]
    warnings += [
        f"we read only its language model, so the layers of {tower} are left out. A log of the server has their shapes"
        for tower in config.towers
    ]

    layers: dict[Engine, Counter[Layer]] = {engine: Counter() for engine in serving.engines}
    for engine, part, layer in sorted(found, key=lambda entry: entry[1] is _HEAD):
        if part not in doubtful:
            layers[engine][layer] += 1
    return layers, warnings


def _block_count(config: Config) -> int:
    """Where the config does not say, enough blocks to meet each kind."""
    lists = [len(entries) for name in _BY_BLOCK if isinstance(entries := config.value(name), list | str)]
    enough = max(config.get("first_k_dense_replace") + 1, *map(config.get, _PERIODS))
    if config.items("mlp_only_layers"):
        enough = max(enough, len(config.items("mlp_only_layers")) + 1)
    count = config.get("num_hidden_layers") or min(lists, default=enough)
    if count > _MOST_BLOCKS:
        raise ValueError(f"{count:,} blocks are more than the limit of {_MOST_BLOCKS:,}")
    return count


def _notes(
    config: Config, quantisation: Quantisation, serving: Serving, layers: dict[Engine, Counter[Layer]]
) -> list[str]:
    notes = []
    if not (quantisation.is_declared or serving.quant):
        notes.append("it names no quantisation, so it is unquantised. If the server converts it, give --quant")
    if any(map(config.value, _DRAFT_BLOCKS)):
        notes.append("its MTP layers, which run only with speculative decoding, are left out")
    if not config.get("num_hidden_layers"):
        notes.append("no num_hidden_layers, so we cannot tell how often each layer runs")
    if any(layer.quant is Quant.MXFP4_FP8 for counts in layers.values() for layer in counts):
        notes.append(_FP8_EXPERTS)
    return notes

"""From a checkpoint's Quark, ModelOpt, compressed-tensors or plain `quantization_config` to each layer's format."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tuner.core.layers import Quant
from tuner.workload.models.config import Config, Unknown
from tuner.workload.models.module_rules import ModuleRules

_Format = Quant | str  # or the name of one that aiter has no table for
_Rules = list[tuple[Sequence[object], _Format]]  # the first that names a module decides

_BESIDE = "hf_quant_config.json"
_PLAIN_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers")
_EXCLUSIONS = (*_PLAIN_EXCLUSIONS, "ignore", "exclude", "exclude_modules")
_FP8_BLOCKS = {(): Quant.FP8_TENSOR, (128, 128): Quant.FP8, (1, 32): Quant.MXFP8}
_METHODS = {
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), Quant.MXFP4_WEIGHTS),
    **dict.fromkeys(("fbgemm_fp8", "ptpc_fp8", "w8a8_fp8"), Quant.FP8_CHANNEL),
    "mxfp8": Quant.MXFP8,
    "w8a8_int8": Quant.INT8,
}
_MODELOPT = {
    "": Quant.BF16,  # only its KV cache is quantised
    "fp8": Quant.FP8_TENSOR,
    "fp8_per_channel_per_token": Quant.FP8_CHANNEL,
    "fp8_pb_wo": Quant.FP8,
    "mxfp8": Quant.MXFP8,
}
_EXPERT_TYPES = {"fp4": Quant.MXFP4_FP8, "mxfp4": Quant.MXFP4_WEIGHTS, "fp8": Quant.FP8}
_IN_GROUPS_OF_32 = {  # by the types of the weights and of the activations
    ("fp4", "fp4"): Quant.MXFP4,
    ("fp4", "fp8"): Quant.MXFP4_FP8,
    ("fp4", ""): Quant.MXFP4_WEIGHTS,
    ("fp8", "fp8"): Quant.MXFP8,
    ("int4", ""): Quant.INT4,
}
_EXPERTS_PARENT = re.compile(r"(?<!mtp\.)layers\.[\d*]+\.(\w+)\.(?:experts|gate$)")
_EXPERT_PARTS = (
    *(f".0.{part}" for part in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")),
    *("", ".gate_up_proj", ".down_proj"),  # where a checkpoint holds them all in one tensor
)


class Quantisation:
    """Says which format each module of a checkpoint has. Raises ValueError for a config that is malformed."""

    def __init__(self, path: Path, config: Config, override: Quant | None) -> None:
        given = Config({}) if override else _declared(path, config)
        self.is_declared, self.method = bool(given.names()), _method(given)
        rules, self._rest = _rules(given, self.method, config) if self.is_declared else ([], override or Quant.BF16)
        self._modules, self._formats = ModuleRules(names for names, _ in rules), [found for _, found in rules]
        parents = (_EXPERTS_PARENT.search(str(name)) for names, _ in rules for name in names)
        self.experts_parent = next((match[1] for match in parents if match), "")  # as this checkpoint calls it

    def of(self, modules: Sequence[str], fused: str = "") -> Quant:
        """Returns the format of modules that run as one layer, such as layers.0.mlp.gate_proj and up_proj.

        A rule may also name that layer, as `fused`. Raises Unknown.
        """
        formats = {self._format(module, *filter(None, [fused])) for module in modules}
        if len(formats) > 1:
            parts = " and ".join(module.rpartition(".")[2] for module in modules)
            raise Unknown(f"{parts} run as one layer, and quantization_config gives them different formats")
        return _known(formats.pop())

    def of_experts(self, module: str) -> Quant:
        return _known(self._format(*(module + part for part in _EXPERT_PARTS)))

    def _format(self, *names: str) -> _Format:
        """The first rule that has any of these names holds."""
        places = [place for place in map(self._modules.first, names) if place is not None]
        return self._formats[min(places)] if places else self._rest


def _known(found: _Format) -> Quant:
    if not isinstance(found, Quant):
        raise Unknown(f"we know of no table of aiter's for {found} (if the server converts it, give --quant)")
    return found


def _declared(path: Path, config: Config) -> Config:
    """Returns the config's own description, or else ModelOpt's file beside it, as the engines do."""
    given = config.part("quantization_config", "compression_config")
    says_nothing = set(given.names()) <= {"quant_method"} and given.text("quant_method") in ("", "modelopt")
    if says_nothing and path.with_name(_BESIDE).exists():
        given = Config.read(path.with_name(_BESIDE))
    inner = given.part("quantization")
    return inner if "quant_algo" in inner.names() else given


def _method(given: Config) -> str:
    method = given.text("quant_method").replace("compressed_", "compressed-")
    if method in ("fp8", "deepseek_v4_fp8"):
        is_dynamic = given.text("activation_scheme") == "dynamic" and "weight_block_size" not in given.names()
        return "dynamic fp8" if is_dynamic else "fp8"
    if "quant_algo" in given.names() and (not method or method.startswith("modelopt")):
        return "modelopt"
    return method or ("compressed-tensors" if given.value("config_groups") else "")


def _rules(given: Config, method: str, config: Config) -> tuple[_Rules, _Format]:
    """Returns them with the format of the modules that none names."""
    by_layer = given.part("quantized_layers")
    # Where ModelOpt has converted some layers of an FP8 checkpoint, those that it ignores stay FP8.
    lists = _PLAIN_EXCLUSIONS if by_layer.names() and method == "fp8" else _EXCLUSIONS
    rules: _Rules = [([name for key in lists for name in given.items(key)], Quant.BF16)]
    rules += [([name], _modelopt_format(by_layer.part(name))) for name in by_layer.names()]
    if kind := config.text("expert_dtype") or given.text("store_dtype", "expert_dtype"):
        rules.append((["experts"], _EXPERT_TYPES.get(kind, f"expert_dtype {kind[:40]}")))

    if method == "modelopt":
        return rules, Quant.BF16 if by_layer.names() else _modelopt_format(given)
    if method == "quark":
        by_name, by_type = given.part("layer_quant_config"), given.part("layer_type_quant_config").part("Linear")
        rules += [([glob], _quark_format(by_name.part(glob))) for glob in by_name.names()]
        return rules, _quark_format(by_type if by_type.names() else given.part("global_quant_config"))
    if method == "compressed-tensors":
        groups = given.part("config_groups")
        targeted = [(group.items("targets"), _group_format(group)) for group in map(groups.part, groups.names())]
        return [*rules, *targeted], next((found for names, found in targeted if "Linear" in names), Quant.BF16)
    if method in ("fp8", "dynamic fp8"):
        return rules, "FP8 in e5m2" if "e5m2" in given.text("fmt") else _fp8_blocks(given.items("weight_block_size"))
    return rules, _METHODS.get(method, f"quant_method {method[:40]}" if method else "a config without a quant_method")


def _modelopt_format(rule: Config) -> _Format:
    algorithm = rule.text("quant_algo")
    return _MODELOPT.get(algorithm, f"ModelOpt's {algorithm[:40].upper()}")


def _fp8_blocks(block: Sequence[object]) -> _Format:
    known = (quant for size, quant in _FP8_BLOCKS.items() if list(size) == list(block))
    return next(known, f"FP8 in blocks of {str(block)[:40]}")


class _Operand(NamedTuple):
    """Says how weights or activations are quantised, in the words that Quark and compressed-tensors share."""

    kind: str = ""  # such as fp8, or blank for plain ones
    per: str = ""  # what has a scale of its own: tensor, channel, token, group or block
    group: object = None
    block: Sequence[object] = ()
    scales: str = ""  # their type


def _quark_format(rule: Config) -> _Format:
    operands = []
    for name in ("weight", "input_tensors"):
        stages = rule.parts(name)
        if len(stages) > 1:
            kinds = " and ".join(stage.text("dtype")[:20] for stage in stages)
            return "NVFP4" if kinds == "fp4 and fp8_e4m3" else f"Quark's quantisation in stages of {kinds[:60]}"
        spec = stages[0] if stages else Config({})
        dtype, per = spec.text("dtype"), spec.text("qscheme").removeprefix("per_")
        kind = "" if dtype in ("bfloat16", "float16") else "fp8" if dtype.startswith("fp8_e4m3") else dtype
        operands.append(
            _Operand(kind, per, spec.value("group_size"), spec.items("block_size"), spec.text("scale_format"))
        )
    return _pair_format(*operands)


def _group_format(group: Config) -> _Format:
    """Returns the format of a group of compressed-tensors, with that library's defaults."""
    operands = []
    for spec in (group.part("weights"), group.part("input_activations")):
        kind = f"{'fp' if spec.text('type') == 'float' else 'int'}{spec.get('num_bits') or 8}" if spec.names() else ""
        size = spec.value("group_size")
        per = spec.text("strategy") or ("channel" if size == -1 else "group" if size else "tensor")
        operands.append(_Operand(kind, per, size, spec.items("block_structure")))
    return _pair_format(*operands)


def _pair_format(weights: _Operand, inputs: _Operand) -> _Format:
    kinds = (weights.kind, inputs.kind)
    if not weights.kind:
        return Quant.BF16
    if weights.kind == "fp4" and weights.group == 16:
        return "NVFP4"
    is_by_32 = (weights.per == "group" and weights.group in (None, 32)) or list(weights.block) == [1, 32]
    if is_by_32 and weights.scales in ("", "e8m0") and kinds in _IN_GROUPS_OF_32:
        return _IN_GROUPS_OF_32[kinds]
    if kinds == ("fp8", "fp8") and weights.per == "block":
        return _fp8_blocks(weights.block or (128, 128))
    if kinds == ("fp8", "fp8") and weights.per == "tensor":
        return Quant.FP8_TENSOR
    if kinds == ("fp8", "fp8") and weights.per == "channel" and inputs.per != "tensor":
        return Quant.FP8_CHANNEL
    if kinds == ("int8", "int8"):
        return Quant.INT8
    size = f" of {weights.group}" if weights.per.endswith("group") and weights.group else ""
    activations = f"{inputs.kind} activations per {inputs.per}" if inputs.kind else "plain activations"
    return f"{weights.kind} weights per {weights.per}{size} with {activations.removesuffix(' per ')}"[:120]

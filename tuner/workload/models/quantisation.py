"""From a `quantization_config` to the format of each layer."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate

from tuner.core.layers import Quant
from tuner.workload.models.config import Config, Unknown

# Checkpoints of multimodal models put their language model in several places.
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "")
_ONE_EXPERT = re.compile(r"(?<=\bexperts\.)\d+")
_FP8_SCALES = {"channel": Quant.FP8_CHANNEL, "tensor": Quant.FP8_TENSOR}
_FP8_BLOCKS = {(): Quant.FP8_TENSOR, (128, 128): Quant.FP8, (1, 32): Quant.MXFP8}
_Format = Quant | str  # or what we do not understand about it


class _Names:
    """This is a list of modules: whole names or parts of them, globs, and regular expressions after "re:"."""

    def __init__(self, entries: Iterable[object]) -> None:
        self._exact: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        globs = []
        for entry in entries:
            if not isinstance(entry, str):
                raise ValueError(f"quantization_config has {repr(entry)[:40]} where a module's name belongs")
            if entry.startswith("re:"):
                try:
                    self._patterns.append(re.compile(entry[3:]))
                except re.error as error:
                    raise ValueError(f"quantization_config: {entry[:60]} is no regular expression: {error}") from None
            elif "*" in entry or "?" in entry:
                globs += [translate(entry), translate(f"{entry}.*")]
            else:  # to name one expert is to name them all, since they run as one layer
                self._exact.add(_ONE_EXPERT.sub("0", entry))
        if globs:
            self._patterns.append(re.compile(f"^(?:{'|'.join(globs)})"))

    def __contains__(self, module: str) -> bool:
        for name in (root + module for root in _ROOTS):
            words = name.split(".")
            runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
            if (self._exact and not self._exact.isdisjoint(runs)) or any(p.search(name) for p in self._patterns):
                return True
        return False


class Quantisation:
    """Says which format each module of a checkpoint has. Raises ValueError for a config that is malformed."""

    def __init__(self, config: Config, override: Quant | None) -> None:
        given = config.part("quantization_config")
        self.is_declared = bool(given.names()) and not override
        self._rules: list[tuple[_Names, _Format]] = []  # the first that names a module decides
        self._rest: _Format = override or Quant.BF16
        self._places: dict[str, int] = {}
        if not self.is_declared:
            return
        lists = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
        self._rules.append((_Names(name for key in lists for name in given.items(key)), Quant.BF16))
        if kind := config.text("expert_dtype"):
            formats = {"fp4": Quant.MXFP4_FP8, "fp8": Quant.FP8}
            self._rules.append((_Names(["experts"]), formats.get(kind, f"expert_dtype {kind[:40]}")))
        method = given.text("quant_method")
        if method == "fp8":
            self._rest = _fp8_blocks(given.items("weight_block_size"))
        elif method == "quark":
            self._read_quark(given)
        elif method in ("compressed-tensors", "compressed_tensors"):
            self._read_groups(given.part("config_groups"))
        else:
            formats = {"mxfp4": Quant.MXFP4_WEIGHTS, "mxfp8": Quant.MXFP8}
            self._rest = formats.get(method, f"quant_method {method[:40] or None}")

    def _read_quark(self, given: Config) -> None:
        by_name = given.part("layer_quant_config")
        self._rules += [(_Names([glob]), _quark_format(by_name.part(glob))) for glob in by_name.names()]
        by_type = given.part("layer_type_quant_config").part("Linear")
        self._rest = _quark_format(by_type if by_type.names() else given.part("global_quant_config"))

    def _read_groups(self, groups: Config) -> None:
        self._rest = Quant.BF16
        for group in map(groups.part, groups.names()):
            targets, found = group.items("targets"), _group_format(group)
            self._rules.append((_Names(targets), found))
            if "Linear" in targets:
                self._rest = found

    def of(self, modules: Sequence[str]) -> Quant:
        """Returns the format of modules that run as one layer, such as layers.0.mlp.gate_proj and up_proj.

        Raises Unknown.
        """
        formats = set(map(self._format, modules))
        if len(formats) > 1:
            parts = " and ".join(module.rpartition(".")[2] for module in modules)
            raise Unknown(f"{parts} run as one layer, and quantization_config gives them different formats")
        if not isinstance(found := formats.pop(), Quant):
            raise Unknown(f"we do not know {found} (--quant names the format)")
        return found

    def of_experts(self, module: str) -> Quant:
        """The first rule that names any of its projections holds for the whole layer."""
        parts = [f"{module}.0.{part}" for part in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")]
        return self.of([min(parts, key=self._first_rule)])

    def _format(self, module: str) -> _Format:
        place = self._first_rule(module)
        return self._rules[place][1] if place < len(self._rules) else self._rest

    def _first_rule(self, module: str) -> int:
        if module not in self._places:
            naming = (place for place, (names, _) in enumerate(self._rules) if module in names)
            self._places[module] = next(naming, len(self._rules))
        return self._places[module]


def _fp8_blocks(block: list[object]) -> _Format:
    known = (quant for size, quant in _FP8_BLOCKS.items() if list(size) == block)
    return next(known, f"FP8 in blocks of {str(block)[:40]}")


def _quark_format(rule: Config) -> _Format:
    if isinstance(rule.value("weight"), list) or isinstance(rule.value("input_tensors"), list):
        return "Quark's quantisation in several stages"
    weight, inputs = rule.part("weight"), rule.part("input_tensors")
    dtype, scheme = weight.text("dtype"), weight.text("qscheme").removeprefix("per_")
    input_dtype, is_mx = inputs.text("dtype"), scheme == "group" and weight.get("group_size") in (0, 32)
    if dtype in ("", "bfloat16", "float16"):
        return Quant.BF16
    if dtype == "fp4" and is_mx and input_dtype in ("fp4", ""):
        return Quant.MXFP4 if input_dtype else Quant.MXFP4_WEIGHTS
    if dtype == input_dtype == "fp8_e4m3":
        if is_mx:
            return Quant.MXFP8
        if scheme == "block":
            return _fp8_blocks(weight.items("block_size") or [128, 128])
        if scheme in _FP8_SCALES:
            return _FP8_SCALES[scheme]
    if dtype == input_dtype == "int8":
        return Quant.INT8
    return f"Quark's {dtype[:20]} weights per {scheme[:20]} with {input_dtype[:20] or 'plain'} activations"


def _group_format(group: Config) -> _Format:
    """Returns the format of a group of compressed-tensors."""
    weights, inputs = group.part("weights"), group.part("input_activations")
    kind, strategy = f"{weights.text('type')[:20]}{weights.get('num_bits')}", weights.text("strategy")
    input_kind = f"{inputs.text('type')[:20]}{inputs.get('num_bits')}" if inputs.names() else ""
    if strategy == "group" and weights.get("group_size") == 32:
        by_kinds = {
            ("int4", ""): Quant.INT4,
            ("float4", ""): Quant.MXFP4_WEIGHTS,
            ("float4", "float4"): Quant.MXFP4,
            ("float8", "float8"): Quant.MXFP8,
        }
        if (kind, input_kind) in by_kinds:
            return by_kinds[kind, input_kind]
    if kind == input_kind == "float8" and strategy == "block":
        return _fp8_blocks(weights.items("block_structure") or [128, 128])
    if kind == input_kind == "float8" and strategy in _FP8_SCALES:
        return _FP8_SCALES[strategy]
    if kind == input_kind == "int8":
        return Quant.INT8
    return f"{kind} weights per {strategy[:20]} with {input_kind or 'plain'} activations"

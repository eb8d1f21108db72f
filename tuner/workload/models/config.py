"""What we are told of a model: its Hugging Face config.json, and how it is served."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core.layers import CallOptions, Quant
from tuner.core.machine import MI355X, Device
from tuner.support.errors import InputError
from tuner.support.files import read_text
from tuner.workload.models.engines import Engine

_WRAPPED = ("text_config", "language_config", "llm_config", "thinker_config")
_INHERITED = ("quantization_config", "compression_config", "torch_dtype", "dtype")
_TOWER = re.compile(r"(vision|visual|vit|image|video|audio|speech|sound|talker|code2wav)(_\w*(config|processor))?")
_LARGEST = 2**24
# Fields that look as if they decide a layer's size or type, and those of them that do not.
_DECISIVE = re.compile(
    r".*(size|dims?|rank|heads|width|groups|experts|_dtype|pattern|types|block_type|configs?"
    r"|_gate|k_eq_v|wide_mlp|shared_layers)"
)
_HARMLESS = re.compile(
    r"(.*_)?(chunk_size|block_size|window_size|kernel_dim|kernel_size|rotary_dim|beam_groups|batch_size)"
    r"|(mtp|mamba|ssm|time_step|vision|visual|audio|image|video|rope|task|generation)_.*"
    r"|ep_size|n_groups|qk_head_dim|head_dim|num_key_value_heads|intermediate_size|moe_router_dtype|torch_dtype"
    r"|attention_head_dim|(quantization|compression)_config|expert_dtype|index_topk_pattern"
)


@dataclass(frozen=True)
class Serving:
    """Holds how the user says that the model is served."""

    tp: int = 1
    ep: int = 1
    max_tokens: int | None = None
    call: tuple[tuple[str, str], ...] = ()  # options that no key holds, by their names in `Shape.call_cells`
    engine: Engine | None = None
    quant: Quant | None = None  # in place of the model's own
    device: Device = MI355X

    @property
    def largest_batch(self) -> int:
        """Returns the limit for a config.json, which does not say how long its prefills are."""
        return self.max_tokens or 32768

    @property
    def options(self) -> CallOptions:
        return CallOptions(self.ep, self.call)

    @property
    def engines(self) -> list[Engine]:
        """Returns the named one, or else all."""
        return [self.engine] if self.engine else list(Engine)


def call_options(pairs: Iterable[str] | None = None, **named: object) -> tuple[tuple[str, str], ...]:
    """Returns `Serving.call` from texts NAME=VALUE, and from the named options that are not None."""
    options = {name: str(value) for name, value in named.items() if value is not None}
    for pair in pairs or ():
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise InputError(f"--call: {pair[:40]!r} is no option of a call; write NAME=VALUE, such as beta=4")
        options[name.lower().replace("-", "_")] = value
    return tuple(sorted(options.items()))


class Unknown(Exception):
    """The config does not tell us enough about some layers. The others can still be read."""


def _towers(values: Mapping[str, Any]) -> list[str]:
    return [name for name, value in values.items() if value and isinstance(value, dict) and _TOWER.fullmatch(name)]


class Config:
    """These are the fields of a config.json.

    It remembers which were asked for. A field of the wrong type raises ValueError.
    """

    def __init__(self, values: Mapping[str, Any], architecture: str = "", towers: Sequence[str] = ()) -> None:
        self._values, self._asked, self.architecture = values, set(towers), architecture
        self.towers = towers  # the fields that describe other networks than the language model

    @classmethod
    def read(cls, path: Path) -> "Config":
        """Reads the file, and takes the language model where it wraps one."""
        text = read_text(path)
        try:
            values = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}:{error.lineno}: not JSON: {error.msg}. Download it again, or if it is a log, name it .log"
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}: too deeply nested, or with too long a number, to be a config.json") from None
        if not isinstance(values, dict):
            raise InputError(f"{path}: not a JSON object, as a config.json is")
        named, towers = values.get("architectures"), _towers(values)
        while inner := next((values[name] for name in _WRAPPED if isinstance(values.get(name), dict)), None):
            values = {
                **inner,
                **{name: values[name] for name in _INHERITED if values.get(name) and not inner.get(name)},
            }
            towers += _towers(values)
        return cls(values, str(named[0]) if named and isinstance(named, list) else "", towers)

    def value(self, *names: str) -> Any:
        """Returns the first of them that is set, or None."""
        self._asked.update(names)
        return next((self._values[name] for name in names if self._values.get(name)), None)

    def _typed(self, names: tuple[str, ...], types: tuple[type, ...], expected: str) -> Any:
        value = self.value(*names)
        is_number = type(value) in (int, float)
        if value is not None and (type(value) not in types or (is_number and not 0 < value < math.inf)):
            name = next(name for name in names if self._values.get(name))
            raise ValueError(f"{name} must be {expected}, not {repr(value)[:40]}")
        return value

    def get(self, *names: str) -> int:
        """Returns a size, or 0."""
        size: int = self._typed(names, (int,), "a positive whole number") or 0
        if size > _LARGEST:
            raise ValueError(f"{names[0]} is larger than the limit of {_LARGEST:,}")
        return size

    def need(self, *names: str) -> int:
        if not (size := self.get(*names)):
            raise Unknown(f"it has no {names[0]}")
        return size

    def number(self, name: str) -> float:
        return float(self._typed((name,), (int, float), "a positive number") or 0)

    def text(self, *names: str) -> str:
        return str(self._typed(names, (str,), "text") or "").strip().lower()

    def items(self, *names: str) -> list[Any]:
        return list(self._typed(names, (list,), "a list") or ())

    def part(self, *names: str) -> "Config":
        return Config(self._typed(names, (dict,), "an object") or {})

    def parts(self, name: str) -> list["Config"]:
        """Returns the object, or each of a list of them."""
        value = self._typed((name,), (dict, list), "an object") or []
        return [Config({name: each}).part(name) for each in (value if isinstance(value, list) else [value])]

    def entry(self, name: str, index: int) -> Any:
        """Returns what a list with an entry for each block says of this one, or None if there is no such list."""
        entries = self.value(name)
        if not isinstance(entries, list | str):
            return None
        if index >= len(entries):
            raise ValueError(f"{name} has {len(entries)} entries, which is fewer than num_hidden_layers")
        return entries[index]

    def names(self) -> list[str]:
        return list(self._values)

    def unread(self) -> list[str]:
        """Returns the fields that nobody asked for, though they seem to decide a size or a type."""
        rest = (name for name, value in self._values.items() if value and name not in self._asked)
        return [name for name in rest if _DECISIVE.fullmatch(name) and not _HARMLESS.fullmatch(name)]

"""One block of a transformer, and what all its layers are read from."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.core.layers import Linear, Phase, Quant
from tuner.workload.models.config import Config, Serving
from tuner.workload.models.engines import Rules
from tuner.workload.models.quantisation import Quantisation

_LETTERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}


def share(size: int, parts: int, what: str, flag: str = "--tp") -> int:
    if size % parts:
        raise ValueError(f"{what} = {size} does not divide by {flag} {parts}; give the {flag} that the server has")
    return size // parts


@dataclass(frozen=True)
class Block:
    config: Config
    quantisation: Quantisation
    serving: Serving
    rules: Rules
    index: int

    @property
    def model_type(self) -> str:
        return self.config.text("model_type")

    @property
    def hidden(self) -> int:
        return self.config.need("hidden_size")

    @property
    def letter(self) -> str:
        """Nemotron's blocks do one thing each: M is Mamba, * attention, - an MLP and E experts. Blank elsewhere."""
        if kind := self.config.entry("layers_block_type", self.index):
            return _LETTERS.get(str(kind), "?")
        return str(self.config.entry("hybrid_override_pattern", self.index) or "")

    def share(self, size: int, what: str) -> int:
        """Returns one rank's part under tensor parallelism."""
        return share(size, self.serving.tp, what)

    def quant(self, module: str, parts: Sequence[str], fused: str = "") -> Quant:
        """Returns the format in which the engine runs these parts of a module."""
        prefix = f"layers.{self.index}.{module}."
        return self._as_run(self.quantisation.of([prefix + part for part in parts], fused and prefix + fused))

    def expert_quant(self, module: str) -> Quant:
        return self._as_run(self.quantisation.of_experts(f"layers.{self.index}.{module}.experts"))

    def _as_run(self, stored: Quant) -> Quant:
        return self.rules.formats.get((self.quantisation.method, stored), stored)

    def linear(
        self, module: str, name: str, n: int, k: int, *parts: str, bias: bool = False, phase: Phase = Phase.ALL
    ) -> Linear:
        """Returns a layer in the checkpoint's format.

        `parts` are the checkpoint's names, where the engine fuses several.
        """
        label = f"{module.rpartition('.')[2]}.{name}"
        quant = self.quant(module, parts or [name], name)
        return Linear(label, n, k, quant, bias, phase, self._dtype)

    def plain(self, name: str, n: int, k: int, bias: bool = False, phase: Phase = Phase.ALL) -> Linear:
        """Returns a layer that the engines never quantise."""
        return Linear(name, n, k, Quant.BF16, bias, phase, self._dtype)

    @property
    def _dtype(self) -> str:
        return "float16" if self.config.text("dtype", "torch_dtype") == "float16" else "bfloat16"

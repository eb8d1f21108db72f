"""The JSON files from which an engine configures a kernel of its own. It takes the entry for the nearest batch size."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner.aiter.jit import digest, short_digest
from tuner.core.candidate import Candidate
from tuner.core.versions import installed_versions
from tuner.ops.family import Family, ShapeType
from tuner.ops.operation import Operation

Config = dict[str, Any]
YOURS = "aiter-tuner-yours.txt"  # marks a folder as ours, and names the one that the variable named before
_LARGEST_BATCH = 2**24


@dataclass(frozen=True)
class EngineFiles:
    engine: str
    label: str
    variable: str  # that names a folder of further files
    home: str  # the folder of the engine's that the variable's is laid out like
    pattern: str  # of the files that it reads in either
    sources: tuple[str, ...]  # the loader, and then the files that launch the kernel as we time it
    lora: tuple[str, str]  # a file, and a class in it that only a server with LoRA makes an object of
    hides_shipped: bool  # whether the engine reads no other folder than the variable's
    variables_module: str = ""  # that may hold on to the variable's value

    @property
    def patterns(self) -> list[str]:
        """Returns patterns of all in its installation that a result depends on."""
        return [*self.sources, self.lora[0], f"{self.home}/{self.pattern}"]

    def root(self) -> Path | None:
        """Returns the directory that holds the installed engine, which is not imported."""
        spec = find_spec(self.engine)
        root = Path(spec.origin).parents[1] if spec and spec.origin else None
        return root if root and (root / self.sources[0]).is_file() else None

    def home_in(self, tree: Path) -> Path | None:
        """Returns the folder of its files in a source tree, if that is this engine's."""
        return next((root / self.home for root in (tree, tree / "python") if (root / self.sources[0]).is_file()), None)

    def unlike_installed(self, home: Path, name: str) -> list[Path]:
        """Returns the files of this name in a source tree's folder that the installed engine does not have."""
        installed = (self.root() or Path()) / self.home
        theirs = ((place, path) for place, path in self.found_in(home).items() if path.name == name)
        return [path for place, path in theirs if digest([path]) != digest([installed / place])]

    def own_folder(self, variables: Mapping[str, str]) -> str:
        """Returns the folder that the user has named, even where one of ours now stands for it."""
        if not (value := variables.get(self.variable, "")):
            return ""
        mark = Path(value, YOURS)
        return mark.read_text(encoding="utf-8") if mark.is_file() else str(Path(value).absolute())

    def identity(self, own: str) -> str:
        """Returns a text that changes with the kernel, or with what the loader chooses. Empty without the engine."""
        if not (root := self.root()):
            return ""
        found = metadata.distributions(name=self.engine, path=[str(root)])
        version = next((distribution.version for distribution in found), "source")
        files = [path for pattern in self.patterns for path in sorted(root.glob(pattern))]
        files += self.found_in(own).values()
        names, triton = [path.name for path in files], installed_versions(None).get("triton")
        return f"{version} {short_digest(digest(files), names, triton)}"

    def hidden(self, own: str) -> dict[str, Path]:
        """Returns the files that the engine no longer finds once the variable names another folder, by name."""
        return self.shipped() if self.hides_shipped and not own else self.found_in(own)

    def shipped(self) -> dict[str, Path]:
        return self.found_in(root / self.home) if (root := self.root()) else {}

    def found_in(self, folder: str | Path) -> dict[str, Path]:
        paths = sorted(Path(folder).glob(self.pattern)) if folder else ()
        return {str(path.relative_to(folder)): path for path in paths if path.is_file()}


_VLLM, _SGLANG = "vllm/model_executor/layers/fused_moe", "sglang/srt/layers/moe/moe_runner/triton_utils"
VLLM = EngineFiles(
    "vllm",
    "vLLM",
    "VLLM_TUNED_CONFIG_FOLDER",
    f"{_VLLM}/configs",
    "*.json",
    (f"{_VLLM}/fused_moe.py", f"{_VLLM}/experts/triton_moe.py"),
    ("vllm/lora/worker_manager.py", "WorkerLoRAManager"),
    hides_shipped=False,
    variables_module="vllm.envs",
)
SGLANG = EngineFiles(
    "sglang",
    "SGLang",
    "SGLANG_MOE_CONFIG_DIR",
    _SGLANG,
    "configs/triton_*/*.json",
    (
        f"{_SGLANG}/fused_moe_triton_config.py",
        f"{_SGLANG}/fused_moe.py",
        "sglang/kernels/ops/moe/fused_moe_triton_kernels.py",
    ),
    ("sglang/srt/lora/lora_manager.py", "LoRAManager"),
    hides_shipped=True,
)


class EngineFamily(Family[ShapeType]):
    """This is a kernel that comes with an engine. A row reaches it through the engine's own files."""

    files: EngineFiles

    def unavailable(self) -> str | None:
        if self.files.engine not in self.machine.engines:
            return f"needs {self.files.label} in the Python that aiter-tuner runs in"
        return super().unavailable()

    @property
    def fits_table(self) -> bool:
        return True

    def conditions(self) -> dict[str, str]:
        return {self.files.engine: self.machine.engines[self.files.engine]}

    def default(self, shape: ShapeType) -> Candidate:
        """Stands for whatever the engine's loader chooses: by the user's file, by its own, or by its rules."""
        return Candidate(self.name)

    @classmethod
    @abstractmethod
    def layer_files(cls, before: Mapping[str, str], tuned: Mapping[int, Candidate]) -> dict[str, str]:
        """Returns the files that change these batch sizes of a layer and no others: text by name."""

    @classmethod
    @abstractmethod
    def asked_as(cls, shape: ShapeType) -> tuple[object, ...]:
        """Returns what the loader is told of the layer, as `deploy/hook.py` compares it."""

    @classmethod
    @abstractmethod
    def file_key(cls, shape: ShapeType) -> object:
        """Returns something that is equal for all layers that may read the same files."""


def engine_family(op: Operation) -> type[EngineFamily] | None:
    """Returns the operation's family, if that is an engine's own kernel. aiter has no part in such an operation."""
    return next((family for family in op.families if issubclass(family, EngineFamily)), None)


def steps_of(chosen: Callable[[int], Config]) -> str:
    """Returns a loader's choices as a line of JSON, each under the batch size from which it holds.

    It asks about every batch size up to 128, and then about at least 64 in each doubling.
    """

    def changes(low: int, high: int) -> dict[int, Config]:
        if high - low <= max(low // 64, 1) and chosen(low) == chosen(high):
            return {}
        if high - low == 1:
            return {high: chosen(high)}
        return changes(low, (low + high) // 2) | changes((low + high) // 2, high)

    return json.dumps({1: chosen(1)} | changes(1, _LARGEST_BATCH), separators=(",", ":"))


def read_steps(steps: str) -> dict[int, Config]:
    return {int(batch): config for batch, config in dict(json.loads(steps)).items()}


def file_with(steps: str, tuned: Mapping[int, Config]) -> str:
    """Returns a file in which only the tuned batch sizes change. It names both ends of every range of the others."""
    before = read_steps(steps)
    starts = sorted({*before, *tuned, *(batch + 1 for batch in tuned)})
    batches = sorted({*starts, *(start - 1 for start in starts[1:])})
    entries = {batch: tuned.get(batch) or before[max(start for start in before if start <= batch)] for batch in batches}
    return json.dumps(entries, indent=4) + "\n"

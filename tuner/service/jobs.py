"""Job files: a run's options in TOML, for `regen` and `serve`."""

import glob
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from tuner.aiter.tree import AiterTree
from tuner.core.layers import Quant
from tuner.core.machine import Device, named_device, parse_device
from tuner.core.settings import Routing, Settings
from tuner.ops.operation import Operation
from tuner.ops.registry import op_named, operations
from tuner.service.releases import CURRENT
from tuner.support.schema import read_toml
from tuner.tuning.job import Job, Sampler, parse_duration
from tuner.workload.asking import Question
from tuner.workload.launch import Launch
from tuner.workload.models.config import Serving, call_options
from tuner.workload.models.engines import Engine

FORMAT_VERSION = 1


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _in_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _operation_names(names: list[str]) -> list[str]:
    return [op_named(name).name for name in names]


def _known_device(text: str) -> str:
    parse_device(text)
    return text


def _known_format(version: int) -> int:
    if version != FORMAT_VERSION:
        raise ValueError(f"{version} is from a newer aiter-tuner; upgrade")
    return version


_COUNT, _TEXT = "a positive whole number", "text"
_Count = Annotated[int, Field(ge=1, description=_COUNT)]
_Texts = Annotated[list[str], BeforeValidator(_as_list), Field(description="a list of texts")]
_Seconds = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
_Word = BeforeValidator(_in_lower_case)


class _Keys(BaseModel):
    """Says what a job file may say."""

    model_config = ConfigDict(extra="forbid", strict=True)

    format: Annotated[_Count, AfterValidator(_known_format)] = FORMAT_VERSION
    out: str = Field(min_length=1, description="a directory's name")
    sources: _Texts = []
    command: _Texts = []
    live: bool = Field(False, description="true or false")
    op: Annotated[_Texts, AfterValidator(_operation_names)] = []
    families: _Texts = []
    spaces: _Texts = []
    follow: _Texts = []
    device: Annotated[str, AfterValidator(_known_device)] | None = Field(None, description=_TEXT)
    replay: str | None = Field(None, min_length=1, description=_TEXT)
    ray: str | None = Field(None, min_length=1, description=_TEXT)
    sampler: Annotated[Sampler, _Word] = Field(Job.sampler, strict=False, description=" or ".join(Sampler))
    routing: Annotated[Routing, _Word] = Field(Settings.routing, strict=False, description=" or ".join(Routing))
    trials: _Count | None = Field(None, description=_COUNT)
    gpus: _Count | None = Field(None, description=_COUNT)
    tp: _Count = Serving.tp
    ep: _Count = Serving.ep
    max_tokens: _Count | None = Field(None, description=_COUNT)
    engine: Annotated[Engine | None, _Word] = Field(None, strict=False, description=" or ".join(Engine))
    quant: Annotated[Quant | None, _Word] = Field(None, strict=False, description=" or ".join(Quant))
    gate_mode: str | None = Field(None, description=_TEXT)
    bias: bool | None = Field(None, description="true or false")
    swiglu_limit: float | None = Field(None, description="a number")
    hidden_pad: int | None = Field(None, description="a whole number")
    intermediate_pad: int | None = Field(None, description="a whole number")
    call: _Texts = []
    seed: int = Field(Settings.seed, ge=0, description="a whole number, 0 or more")
    time_budget: _Seconds | None = None
    timeout: _Seconds = Settings.timeout_s
    poll: _Seconds = 10.0
    aiter_triton: bool = Field(False, description="true or false")


@dataclass(frozen=True)
class JobFile:
    job: Job
    device: Device | None  # that it is meant for
    follow: tuple[str, ...]  # patterns of log files
    poll_s: float

    def on(self, gfx: str) -> Job:
        return replace(self.job, out=Path(str(self.job.out).replace("{gfx}", gfx)))


def _ops_in(out: Path) -> tuple[Operation, ...]:
    """Returns those that the job has made tables of before, on any device."""
    pattern = glob.escape(str(out)).replace("{gfx}", "*")
    folders = [*glob.glob(pattern), *glob.glob(f"{pattern}/{CURRENT}")]
    return tuple(op for op in operations() if any(Path(folder, op.table.file_name).exists() for folder in folders))


def read_job_file(path: Path, aiter: Path | None = None) -> JobFile:
    """Returns the job. Paths in it are relative to the file, and may begin with ~."""
    keys, base = read_toml(path, _Keys), path.parent

    def placed(name: str) -> Path:
        return base / os.path.expanduser(name)

    def is_path(source: str) -> bool:
        return (base / source).exists() or "/" in source or (bool(Path(source).suffix) and ":" not in source)

    meant = parse_device(keys.device) if keys.device else None
    device = named_device(keys.device) if keys.command and meant and meant.is_amd else None
    tree = AiterTree.at(aiter) if aiter else None
    named = keys.model_dump(include={"gate_mode", "bias", "swiglu_limit", "hidden_pad", "intermediate_pad"})
    job = Job(
        out=placed(keys.out),
        sources=tuple(str(placed(source)) if is_path(source) else source for source in keys.sources),
        serving=Serving(keys.tp, keys.ep, keys.max_tokens, call_options(keys.call, **named), keys.engine, keys.quant),
        ops=tuple(map(op_named, keys.op)),
        likely_ops=_ops_in(placed(keys.out)),
        families=tuple(keys.families),
        aiter_triton=keys.aiter_triton,
        spaces=tuple(placed(space) for space in keys.spaces),
        trials=keys.trials,
        time_budget_s=keys.time_budget,
        sampler=keys.sampler,
        settings=Settings(seed=keys.seed, routing=keys.routing, timeout_s=keys.timeout),
        gpus=keys.gpus,
        ray=keys.ray,
        replay=placed(keys.replay) if keys.replay else None,
        question=Question(Launch.of(keys.command, base), device, tree, keys.live) if keys.command else None,
    )
    follow = tuple(os.path.join(glob.escape(str(base)), os.path.expanduser(pattern)) for pattern in keys.follow)
    return JobFile(job, meant, follow, keys.poll)

"""Which GPUs the user's variables allow."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from threading import Event
from typing import Protocol

from tuner.core.outcomes import Failed
from tuner.runners.worker import Worker

# ROCr applies its list first, and HIP's or CUDA's then picks from what is left.
_ROCR = "ROCR_VISIBLE_DEVICES"
_VARIABLES = (_ROCR, "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_TIMEOUT_S = 60.0


class _CudaCalls(Protocol):
    def device_count(self) -> int: ...


def count_gpus() -> int:
    """Returns those that torch sees, and 1 where it sees none."""
    with closing(Worker[_CudaCalls](partial(import_module, "torch.cuda"), os.environ, Event())) as worker:
        count = worker.call(_TIMEOUT_S, _CudaCalls.device_count)
    return 1 if isinstance(count, Failed) else max(count, 1)


def gpu_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


@contextmanager
def only_gpu_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets these, unsets the others, and puts all back."""
    before = gpu_variables()
    _set_only(variables)
    try:
        yield
    finally:
        _set_only(before)


def _set_only(variables: Mapping[str, str]) -> None:
    for name in _VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(variables)


def objection_to(gpu: str, node: Mapping[str, str], user: Mapping[str, str]) -> str | None:
    """Says why the GPU that Ray has assigned is not allowed.

    `node` holds the variables of its actor, and `user` those of a coordinator on the same host. Empty ones are how Ray
    itself starts a coordinator, and forbid nothing.
    """
    if user.get(_ROCR) and user[_ROCR] != node.get(_ROCR):
        return f"Ray was started without {_ROCR}={user[_ROCR]}, so it numbers the GPUs otherwise"
    for name, listed in (*node.items(), *user.items()):
        if name != _ROCR and listed and gpu not in listed.replace(" ", "").split(","):
            return f"Ray assigned GPU {gpu}, which {name}={listed} does not allow"
    return None

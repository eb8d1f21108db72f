"""Runs rank 0 of an engine without a GPU or weights."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # noqa: F401 (it has to see the true torch.cuda as it is imported)

from . import absent, hub, meta, natives, rocm
from .recorder import Recorder

_MOST_RANKS = 64


class Tolerant(Recorder):
    """Lets an engine run on an aiter that is older than it needs, and notes what that aiter lacks."""

    def accepted(self, function: Any, signature: inspect.Signature, kwargs: dict[str, Any]) -> dict[str, Any]:
        unknown = kwargs.keys() - signature.parameters.keys()
        if not unknown or any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            return kwargs
        for name in unknown:
            self.note(f"{function.__name__}({name})", "lacks")
        return {name: value for name, value in kwargs.items() if name not in unknown}


def run(question: dict[str, Any]) -> None:
    recorder, work, gpu = Tolerant(question["answer"]), Path(question["work"]), rocm.present()
    if gpu and question["device"] not in (None, list(gpu[:2])):
        gpu = None
    gfx, cu_num = gpu[:2] if gpu else question["device"] or ("gfx950", 256)
    recorder.say(gfx=gfx, cu_num=cu_num, is_pretended=not gpu, progress="importing the engine")
    if not gpu:
        rocm.pretend(recorder, work, gfx, cu_num, _MOST_RANKS)
    rocm.spare_aiter(work, has_rocm=bool(gpu))
    meta.install(recorder, gpu[2] if gpu else rocm.memory_of(gfx), _MOST_RANKS)
    natives.install(recorder, work, has_rocm=bool(gpu))
    absent.fill_in_imports(recorder)
    hub.fetch_only_configs()
    recorder.watch(question["lookups"], question["triton"])
    import_module("aiter")
    import_module(f".drive_{question['engine']}", __package__).run(recorder, question["argv"])

"""Records a real server's lookups as it starts. vLLM and SGLang load this through their entry points for plugins."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch

from . import rocm
from .hooks import ENGINES, after_import, callers, package_of
from .installed import described
from .recorder import Recorder

QUESTION = "AITER_TUNER_QUESTION"


class LiveRecorder(Recorder):
    """Notes each call once for each set of weights, since a server runs every step several times as it starts."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._seen: set[object] = set()

    def add(self, call: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            return
        layer, tensors = "", list[torch.Tensor]()
        for frame in callers():
            if not tensors and package_of(frame) == "aiter":
                values = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount])
                tensors = [value for value in values if isinstance(value, torch.Tensor)][1:2]
            if isinstance(owner := frame.f_locals.get("self"), torch.nn.Module) and tensors:
                layer = self.general(str(getattr(owner, "prefix", "") or type(owner).__name__))
                break
        if (known_as := (str(call), *(weights.data_ptr() for weights in tensors))) not in self._seen:
            if not self._seen and (gpu := rocm.present()):
                self.say(gfx=gpu[0], cu_num=gpu[1])
            self._seen.add(known_as)
            self.say(seen={"layer": layer, **call}, by=os.getpid())


@cache
def register() -> None:
    question = json.loads(Path(os.environ[QUESTION]).read_bytes())
    recorder = LiveRecorder(question["answer"])
    recorder.say(**described(next(name for name in map(package_of, callers()) if name in ENGINES)), pid=os.getpid())
    recorder.watch(question["lookups"], question["triton"])

    def tell_when_serving(module: Any) -> None:
        start = module.Server.startup

        async def startup(*args: Any, **kwargs: Any) -> None:
            await start(*args, **kwargs)
            recorder.say(is_serving=True)

        module.Server.startup = startup

    after_import("uvicorn.server", tell_when_serving)

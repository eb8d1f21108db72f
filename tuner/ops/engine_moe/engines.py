"""Calls each engine's own MoE and its own loader. Only a worker imports this."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tuner.aiter.imported import module_name
from tuner.ops.engine_files import SGLANG, VLLM, Config, EngineFiles
from tuner.ops.engine_moe.shape import FP8_CHANNEL, ExpertsShape, operands_of
from tuner.support.patching import variables_set

Configs = tuple[Config, ...]  # one for each of a layer's files


class Engine(ABC):
    files: EngineFiles

    def __init__(self) -> None:
        import_module("tuner.kernels")  # has to come before anything else imports Triton
        own = self.files.own_folder(os.environ)  # our earlier files are not what we have to beat
        os.environ.pop(self.files.variable, None)
        os.environ.update({self.files.variable: own} if own else {})
        self._loader = import_module(module_name(self.files.sources[0]))
        self._package = import_module(str(self._loader.__package__))
        self._moe = import_module(".fused_moe", self._loader.__package__)

    @abstractmethod
    def names(self, shape: ExpertsShape) -> list[str]:
        """Returns the layer's files, as paths in the folder that the variable names."""

    @abstractmethod
    def chosen(self, shape: ExpertsShape) -> Configs:
        """Returns what its loader gives for a call."""

    @abstractmethod
    def _call(self, shape: ExpertsShape, x: Tensor, arguments: dict[str, Any]) -> Tensor: ...

    def refusal(self, shape: ExpertsShape) -> str | None:
        """Says why a server would launch a file's configuration otherwise than `run` does."""
        return None

    def run(self, shape: ExpertsShape, configs: Configs | None, fp8: str, *tensors: Tensor) -> Tensor:
        """Without `configs`, its loader chooses."""
        arguments: dict[str, Any] = {
            each.name: tensor for each, tensor in zip(operands_of(shape), tensors, strict=True)
        }
        for name, pad in (("w1", shape.pad1), ("w2", shape.pad2)):
            weights = arguments[name].view(getattr(torch, fp8)) if shape.is_fp8 else arguments[name]
            arguments[name] = weights[..., :-pad] if pad else weights
        arguments |= {f"use_{shape.dtype}": True} if shape.dtype else {}
        arguments |= {"per_channel_quant": shape.quant == FP8_CHANNEL, "block_shape": shape.block_shape}
        override = self._package.override_config(*(configs or [None]))
        override.__enter__()
        try:
            return self._call(shape, arguments.pop("x"), arguments)
        finally:
            override.__exit__(None, None, None)  # told of an error, vLLM's would stay in force

    @contextmanager
    def reading(self, folder: str) -> Iterator[None]:
        self._loader.get_moe_configs.cache_clear()
        try:
            with variables_set({self.files.variable: folder}):
                yield
        finally:
            self._loader.get_moe_configs.cache_clear()


class Vllm(Engine):
    files = VLLM

    def names(self, shape: ExpertsShape) -> list[str]:
        return [self._loader.get_config_file_name(shape.experts, shape.intermediate, shape.dtype, shape.block_shape)]

    def chosen(self, shape: ExpertsShape) -> Configs:
        return (self._loader.try_get_optimal_moe_config(*shape.loader_arguments(), block_shape=shape.block_shape),)

    def refusal(self, shape: ExpertsShape) -> str | None:
        layer = shape.experts, shape.intermediate, shape.dtype
        if shape.block_shape == [128, 128] and self._loader.get_moe_configs(*layer, 128, 128, down_moe=True):
            return "vLLM has a file for this layer's down projection, whose path only a server takes"
        return None

    def _call(self, shape: ExpertsShape, x: Tensor, arguments: dict[str, Any]) -> Tensor:
        out: Tensor = self._moe.fused_experts_impl(x, global_num_experts=shape.experts * shape.ep, **arguments)
        return out


class Sglang(Engine):
    files = SGLANG

    def __init__(self) -> None:
        super().__init__()
        arguments = import_module("sglang.srt.server_args").ServerArgs(model_path="dummy")
        import_module("sglang.srt.runtime_context").publish(arguments, role="test")

    def names(self, shape: ExpertsShape) -> list[str]:
        experts, _, width = shape.loader_arguments()[1]
        layer = experts, width, shape.dtype, shape.block_shape, shape.quant == FP8_CHANNEL
        folder = f"configs/triton_{self._loader.triton.__version__.replace('.', '_')}"
        return [f"{folder}/{self._loader.get_config_file_name(*layer, down_moe=down)}" for down in (False, True)]

    def chosen(self, shape: ExpertsShape) -> Configs:
        up, (down, _) = self._loader.try_get_optimal_moe_config(
            *shape.loader_arguments(),
            block_shape=shape.block_shape,
            per_channel_quant=shape.quant == FP8_CHANNEL,
            return_down_config=True,
        )
        return up, down or up

    def _call(self, shape: ExpertsShape, x: Tensor, arguments: dict[str, Any]) -> Tensor:
        if shape.ep > 1:
            arguments["topk_ids"] = arguments.pop("expert_map")[arguments["topk_ids"]]
        # It works in place, as a server has it do. Otherwise it needs a group of ranks to allocate from.
        out: Tensor = self._moe.fused_experts_impl(x.clone(), inplace=True, filter_expert=shape.ep > 1, **arguments)
        return out


@cache
def engine(name: str) -> Engine:
    return {"vllm": Vllm, "sglang": Sglang}[name]()

"""Puts an engine on torch's meta device: no tensor has memory, no kernel is launched, and no other rank exists."""

import ctypes
import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from .absent import Placeholder
from .experts import Experts
from .hooks import after_import, callers, returning
from .recorder import KeyKnown, Recorder

META = torch.device("meta")
_READS = frozenset(("tolist", "numpy", "cpu", "__array__", "unique"))
_PRODUCTS = frozenset(("linear", "mm", "bmm", "matmul", "__matmul__", "addmm", "addmm_", "einsum", "_scaled_mm"))
# torch works out these results' sizes in Python, which would take a third of the time if each block did it again.
_SLOW = _PRODUCTS | {
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "neg",
    "rsqrt",
    "sigmoid",
    "silu",
    "mean",
    "sum",
    "cat",
    "clamp",
}
_SLOW |= {
    "add_",
    "mul_",
    "__rsub__",
    "__pow__",
    "softmax",
    "where",
    "clone",
    "empty_like",
    "zeros_like",
    "index_select",
}
_TORCHS_OWN = frozenset(("aten", "prims", "c10d", "_c10d_functional", "profiler"))
_ATEN = torch.library.Library("aten", "IMPL")
_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


class OnMeta(TorchFunctionMode):
    """Sends to meta what is meant for the GPU, and answers with ones where a tensor's values are read.

    On meta, torch would run a custom op's fake. This runs its body, since that is what chooses the kernel.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.bodies: dict[str, Callable[..., Any]] = {}
        self._results: dict[object, Any] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(function, _OPS):
            return self._custom_op(function, args, kwargs)
        name = getattr(function, "__name__", "")
        if "device" in kwargs or "pin_memory" in kwargs:
            kwargs = {key: _placed(value) if key == "device" else value for key, value in kwargs.items()}
            kwargs.pop("pin_memory", None)
        if not (args and isinstance(tensor := args[0], torch.Tensor)):
            return self._remembered(function, args, kwargs) if name in _SLOW else function(*args, **kwargs)
        if name == "to":
            args = (tensor, *map(_placed, args[1:2]), *args[2:])
        elif name in ("cuda", "pin_memory"):
            return tensor.to(META) if name == "cuda" else tensor
        elif name == "copy_" and getattr(args[1], "is_meta", False):
            return tensor
        if tensor.is_meta:
            if name in _READS or (name == "to" and "cpu" in map(str, (*args[1:2], kwargs.get("device")))):
                return function(torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu"), *args[1:], **kwargs)
            if name in ("equal", "allclose"):
                return True
            if name in _PRODUCTS:
                self._recorder.launched(f"torch.{name.strip('_')}")
        return self._remembered(function, args, kwargs) if name in _SLOW else function(*args, **kwargs)

    def _remembered(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Calls a function whose result is its first argument or a new tensor, once for each set of sizes."""
        call = (function, _described(args), _described(tuple(kwargs.items())))
        if layout := self._results.get(call):
            return args[0] if layout is True else torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta and "out" not in kwargs:
            self._results[call] = (bool(args) and result is args[0]) or (result.shape, result.stride(), result.dtype)
        return result

    def _custom_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op._schema.name if isinstance(op, torch._ops.OpOverload) else op._qualified_op_name
        namespace, recorder = name.partition("::")[0], self._recorder
        if namespace in _TORCHS_OWN:
            return op(*args, **kwargs)
        if name not in self.bodies:
            recorder.launched(name.replace("::", "."))
            return self._fake(op, name, args, kwargs)
        outside, recorder.running_op = recorder.running_op, sys._getframe() if namespace == "aiter" else None
        try:
            with self:
                return self.bodies[name](*args, **kwargs)
        except KeyKnown:
            pass
        except Exception as error:
            recorder.lost(name, error)
        finally:
            recorder.running_op = outside
        return self._fake(op, name, args, kwargs)

    def _fake(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        try:
            return self._remembered(op, args, kwargs)
        except NotImplementedError:  # it has none
            return result_of(name, args)


def _described(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else str(value)


def _placed(device: Any) -> Any:
    is_gpu = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return META if is_gpu or type(device) is int else device


def result_of(kernel: str, args: tuple[Any, ...]) -> Any:
    """Returns what one of an engine's compiled kernels would. Nearly all write into an argument."""
    name = kernel.replace("::", ".").rpartition(".")[2]
    if name in ("wvSplitK", "LLMM1", "wvSplitKrc"):
        x, weights = args[:2] if name == "wvSplitKrc" else args[1::-1]
        return x.new_empty(len(x), len(weights))
    return next((arg for arg in args if isinstance(arg, torch.Tensor)), None)


class _Idle:
    """This is a stream, an event or a graph, with nothing to wait for."""

    cuda_stream, device, device_index = 0, META, 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "_Idle":
        return self

    __exit__ = wait_stream = wait_event = record = wait = synchronize = replay = pool = returning(None)
    query, elapsed_time, priority_range = returning(True), returning(0.0), returning((0, -1))

    def record_event(self, event: object = None) -> "_Idle":
        return self


def install(recorder: Recorder, memory: int, ranks: int) -> None:
    mode, idle = OnMeta(recorder), _Idle()
    _remember_bodies(mode)
    nothing = (
        *("set_device", "set_device_index", "set_stream", "synchronize", "empty_cache", "manual_seed_all", "init"),
        *("reset_peak_memory_stats", "set_per_process_memory_fraction"),
    )
    answers = {
        **dict.fromkeys(nothing),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
        **dict.fromkeys(("current_device", "current_device_index"), 0),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (memory, memory)),
        **dict.fromkeys(("current_stream", "default_stream", "stream", "device", "device_index", "graph"), idle),
        "device_count": ranks,
        "is_current_stream_capturing": False,
        "memory_stats": {"allocated_bytes.all.peak": 0, "allocated_bytes.all.current": 0},
        "graph_pool_handle": (0, 0),
    }
    for module in (torch.cuda, torch.accelerator):
        vars(module).update({name: returning(answer) for name, answer in answers.items() if hasattr(module, name)})
    vars(torch.cuda).update(Stream=_Idle, Event=_Idle, CUDAGraph=_Idle, ExternalStream=_Idle)
    vars(torch).update(Stream=_Idle, Event=_Idle)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)  # type: ignore[assignment]
    torch.Tensor.record_stream = returning(None)  # type: ignore[method-assign]
    default_device = DeviceContext.__init__  # this mode runs beneath ours
    DeviceContext.__init__ = lambda context, device: default_device(context, _placed(device))  # type: ignore[assignment]
    device_module, from_dlpack = torch.get_device_module, torch.utils.dlpack.from_dlpack
    vars(torch).update(
        get_device_module=lambda device=None: device_module("cpu" if str(device) == "cpu" else "cuda"),
        from_dlpack=lambda x, **options: x if isinstance(x, torch.Tensor) else from_dlpack(x, **options),
    )
    _ATEN.impl("_local_scalar_dense", lambda x: torch.ones((), dtype=x.dtype, device="cpu").item(), "Meta")
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    _be_the_only_rank()
    after_import("triton.runtime.autotuner", functools.partial(_launch_no_triton, recorder, Experts(recorder)))
    after_import("triton", lambda triton: setattr(triton, "compile", returning(Placeholder("triton", returning(None)))))
    _launch_nothing_by_hand(recorder)
    after_import("flydsl.compiler", _launch_no_flydsl)
    torch.overrides._push_mode(mode)


def _remember_bodies(mode: OnMeta) -> None:
    register: Any = torch.library.Library.impl

    def impl(library: Any, op: Any, body: Callable[..., Any], dispatch_key: str = "", **options: Any) -> Any:
        if isinstance(op, str) and dispatch_key in ("CUDA", "CompositeExplicitAutograd"):
            mode.bodies[f"{library.ns}::{op.rpartition(':')[2]}"] = body
        return register(library, op, body, dispatch_key, **options)

    torch.library.Library.impl = impl  # type: ignore[assignment]


def _be_the_only_rank() -> None:
    """Process groups have their true sizes, and open no socket. Every other rank has what this one has."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed: Any = torch.distributed
    start, new_group = distributed.init_process_group, distributed.new_group

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        world_size = inspect.signature(start).bind(*args, **kwargs).arguments["world_size"]
        start("fake", store=FakeStore(), rank=0, world_size=world_size)

    def all_gather_object(gathered: list[object], own: object, group: object = None) -> None:
        gathered[:] = [own] * len(gathered)

    def all_gather(gathered: Any, own: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        for part in gathered if isinstance(gathered, list) else [] if own.is_meta else gathered.view(-1, own.numel()):
            part.copy_(own.reshape(part.shape))

    distributed.all_reduce = lambda tensor, op=None, group=None, **options: all_alike(tensor, group)
    distributed.all_gather = distributed.all_gather_into_tensor = distributed.all_gather_single = all_gather
    distributed.init_process_group, distributed.all_gather_object = init_process_group, all_gather_object
    distributed.new_group = lambda ranks=None, *args, **kwargs: new_group(ranks, backend="fake")
    for name in ("barrier", "monitored_barrier", "broadcast_object_list", "broadcast"):
        setattr(distributed, name, returning(None))


def all_alike(tensor: torch.Tensor, group: Any) -> None:
    """Ranks tell each other their batch sizes by summing a table in which each has filled its own column."""
    if not tensor.is_meta and tensor.shape[-1:] == (torch.distributed.get_world_size(group),):
        tensor[...] = tensor[..., :1].clone()


def _launch_no_triton(recorder: Recorder, experts: Experts, autotuner: Any) -> None:
    def run(kernel: Any, *args: Any, **options: Any) -> None:
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        if not experts.takes(kernel, args, options):
            recorder.launched(f"triton.{kernel.__name__}")

    start = autotuner.Autotuner.__init__  # a newer Triton refuses the keys of some of aiter's kernels
    autotuner.Autotuner.__init__ = lambda self, fn, names, configs, key, *args, **options: start(
        self, fn, names, configs, [], *args, **options
    )
    autotuner.Autotuner.best_config = None
    autotuner.JITFunction.run = autotuner.Autotuner.run = autotuner.Heuristics.run = run


def _launch_nothing_by_hand(recorder: Recorder) -> None:
    """SGLang calls HIP's launch through ctypes, which on a real GPU would follow the null pointers of meta tensors."""
    find = ctypes.CDLL.__getitem__

    def symbol(library: ctypes.CDLL, name: str) -> Any:
        def launch(*args: object) -> int:
            recorder.launched(str(next(callers()).f_globals["__name__"]))
            return 0

        return launch if re.fullmatch(r"hip\w*Launch\w*", str(name)) else find(library, name)

    ctypes.CDLL.__getitem__ = symbol  # type: ignore[method-assign]


def _launch_no_flydsl(compiler: Any) -> None:
    compiler.jit_function.JitFunction.__call__ = returning(None)
    compiler.compile = returning(returning(None))

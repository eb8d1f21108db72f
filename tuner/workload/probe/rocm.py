"""Answers an engine's and aiter's questions about the GPU, on a machine that does not have it."""

import importlib.util
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from .absent import CompiledPackage, Placeholder
from .hooks import after_import, returning
from .meta import result_of
from .recorder import Recorder

VERSION = "7.2.0"
_NAMES = {("gfx950", 256): "MI355X", ("gfx942", 304): "MI300X", ("gfx942", 80): "MI308X"}
_COMPILED = ("_C", "_rocm_C", "_moe_C", "_C_cache_ops", "sgl_kernel")  # the engines' namespaces in torch.ops


def present() -> tuple[str, int, int] | None:
    """Returns the architecture, the CU count and the memory of this machine's AMD GPU."""
    if not (torch.version.hip and torch.cuda.is_available()):
        return None
    gpu = torch.cuda.get_device_properties(0)
    return gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count, gpu.total_memory


def memory_of(gfx: str) -> int:
    return (192 if gfx == "gfx942" else 288) << 30


def pretend(recorder: Recorder, work: Path, gfx: str, cu_num: int, ranks: int) -> None:
    name = f"AMD Instinct {_NAMES.get((gfx, cu_num), gfx)}"
    gpu = SimpleNamespace(
        name=name,
        gcnArchName=gfx,
        multi_processor_count=cu_num,
        total_memory=memory_of(gfx),
        major=9,
        minor=int(gfx[4]),
        warp_size=64,
        is_integrated=False,
        L2_cache_size=4 << 20,
        shared_memory_per_block=(160 if gfx == "gfx950" else 64) << 10,
    )
    answers = {"get_device_properties": gpu, "get_device_name": name, "get_device_capability": (gpu.major, gpu.minor)}
    vars(torch.cuda).update({question: returning(answer) for question, answer in answers.items()})
    vars(torch.cuda).update(is_available=returning(True), is_bf16_supported=returning(True))
    vars(torch.cuda.memory).update(get_allocator_backend=returning("none"))
    vars(torch.version).update(hip=torch.version.hip or VERSION, cuda=None)
    _write_tools(work, gfx, cu_num)
    sys.modules["amdsmi"] = _amdsmi(gpu, ranks)
    after_import("triton", lambda triton: _give_triton_a_target(triton, gpu))
    sys.meta_path.insert(0, CompiledPackage("sgl_kernel", recorder))
    for namespace in _COMPILED:
        setattr(torch.ops, namespace, _Kernels(namespace, recorder.launched))
    register_fake: Any = torch.library.Library._register_fake

    def register_if_it_exists(*args: Any, **options: Any) -> None:
        with suppress(RuntimeError):  # the op is in a library that does not load here
            register_fake(*args, **options)

    torch.library.Library._register_fake = register_if_it_exists  # type: ignore[method-assign]


class _Kernels(Placeholder):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        super().__call__(*args, **kwargs)
        return result_of(self.__name__, (*args, *kwargs.values()))


def _write_tools(work: Path, gfx: str, cu_num: int) -> None:
    """aiter runs these programs, and builds under these directories."""
    tools = work / "rocm/bin"
    tools.mkdir(parents=True)
    agent = f"Agent 1\n  Name: {gfx}\n  Device Type: GPU\n  Compute Unit: {cu_num}"
    for tool, answer in (("rocminfo", agent), ("hipconfig", str(torch.version.hip))):
        (tools / tool).write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tools / tool).chmod(0o700)
    os.environ.update(PATH=f"{tools}{os.pathsep}{os.environ.get('PATH', '')}", ROCM_HOME=str(tools.parent))
    os.environ.update(AITER_JIT_DIR=str(work / "jit"), AITER_ROOT_DIR=str(work / "home"), CU_NUM=str(cu_num))
    os.environ.pop("GPU_ARCHS", None)


def _amdsmi(gpu: SimpleNamespace, ranks: int) -> ModuleType:
    def unknown(*args: object) -> None:
        raise RuntimeError("this machine has no AMD GPU")

    def other(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return unknown if name.startswith("amdsmi_") else Placeholder(name, returning(None))

    asic = {"target_graphics_version": gpu.gcnArchName, "device_id": "", "market_name": gpu.name}
    module = ModuleType("amdsmi")
    vars(module).update(
        __spec__=ModuleSpec("amdsmi", None),
        __getattr__=other,
        AmdSmiException=RuntimeError,
        amdsmi_init=returning(None),
        amdsmi_shut_down=returning(None),
        amdsmi_get_processor_handles=returning(list(range(ranks))),
        amdsmi_get_gpu_asic_info=returning(asic),
        amdsmi_get_gpu_memory_total=returning(gpu.total_memory),
    )
    return module


def _give_triton_a_target(triton: Any, gpu: SimpleNamespace) -> None:
    target = triton.backends.compiler.GPUTarget("hip", gpu.gcnArchName, gpu.warp_size)
    limits = {"max_shared_mem": gpu.shared_memory_per_block, "multiprocessor_count": gpu.multi_processor_count}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=returning(target),
            get_benchmarker=returning(None),
            get_current_device=returning(0),
            utils=SimpleNamespace(get_device_properties=returning(limits)),
        )
    )


def spare_aiter(work: Path, has_rocm: bool) -> None:
    """Keeps builds and Python's caches out of the installed aiter."""
    os.environ.pop("AITER_REBUILD", None)
    if not ((spec := importlib.util.find_spec("aiter")) and spec.origin):
        return
    package, write = Path(spec.origin).parent, SourceFileLoader.set_data
    own = tuple(f"{package.parent / name}{os.sep}" for name in ("aiter", "aiter_meta", "csrc"))

    def set_data(loader: Any, path: str, *args: Any, **options: Any) -> None:
        if not os.path.normpath(path).startswith(own):
            write(loader, path, *args, **options)

    SourceFileLoader.set_data = set_data  # type: ignore[method-assign, assignment]
    if has_rocm:
        (work / "jit").mkdir(exist_ok=True)
        for module in Path(os.environ.get("AITER_JIT_DIR") or package / "jit").glob("*.so"):
            (work / "jit" / module.name).symlink_to(module.resolve())
        os.environ["AITER_JIT_DIR"] = str(work / "jit")

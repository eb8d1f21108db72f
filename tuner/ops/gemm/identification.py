"""Tells which of a module's compiled kernels a call launches, by the names that the profiler sees on the device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch._C._autograd import DeviceType

from tuner.ops.gemm.rebuilding import BUILD
from tuner.ops.operation import Launched

Call = Callable[[], Any]


def kernel_names(call: Call) -> frozenset[str]:
    """Returns the names of all that the call runs on the GPU."""
    if not torch.cuda.is_available():
        return frozenset()
    call()  # whatever it builds or sets up once stays out of the profile
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return frozenset(event.name for event in profile.events() or () if event.device_type == DeviceType.CUDA)


def identified(claimed: Launched, public: Call, wanted: str, known: Mapping[str, Call]) -> Launched:
    """Returns what Python claims of the public op, confirmed, refuted or put in doubt by the device.

    `known` launches each kernel by name through the tuning module, which holds them all.
    """
    seen = kernel_names(public)

    def is_seen(name: str) -> bool | None:
        """Returns none for a kernel that does not run."""
        try:
            names = kernel_names(known[name])
        except RuntimeError:
            return None
        return names <= seen if names else None

    def in_doubt(why: str) -> Launched:
        return replace(claimed, doubt=f"the kernel is compiled in, and {why}")

    if not seen:
        return in_doubt("the profiler saw nothing on the device")
    is_wanted = is_seen(wanted) if wanted in known else None
    others = (name for name in known if name != wanted)
    if is_wanted is None:
        return in_doubt("aiter's tuning module does not run it for comparison")
    if is_wanted:  # a match counts only if another kernel would not have matched too
        can_differ = any(is_seen(name) is False for name in others)
        return claimed if can_differ else in_doubt("the profiler's names do not tell the kernels apart")
    if instead := next(filter(is_seen, others), None):
        return replace(claimed, kernel=instead, obeys_row=False, remedy=BUILD)
    return in_doubt("what ran on the device matches no kernel of aiter's tuning module")

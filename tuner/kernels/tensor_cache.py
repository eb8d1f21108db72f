"""Other forms of a weight tensor, each made once and kept for as long as that tensor lives."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class TensorCache:
    """Gives what `make` makes of a tensor. `copies` says that it is new memory, not a view."""

    def __init__(self, make: Callable[..., Tensor], copies: bool = False) -> None:
        self._make, self._copies = make, copies
        self._entries: dict[int, tuple[object, Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor, *args: object) -> Tensor:
        """`args` go to `make`, and have to be the same at each call for one tensor."""
        # The pointer only tells that a live tensor was given other memory. It cannot have been reused,
        # because the entry holds the memory that it was made from.
        stamp: object = tensor.data_ptr()
        if self._copies and not tensor.is_inference():
            stamp = (stamp, tensor._version)
        entry = self._entries.get(id(tensor))
        if entry and entry[0] == stamp:
            return entry[2]
        source = tensor.detach()  # a view of the tensor itself would keep it alive for ever
        made = self._make(source, *args)
        if self._copies and is_capturing():
            return made  # it holds nothing until the graph runs
        if self._copies and made.is_cuda:
            torch.cuda.current_stream().synchronize()  # other streams may use it next
        if not entry:
            weakref.finalize(tensor, self._entries.pop, id(tensor), None)
        self._entries[id(tensor)] = (stamp, source, made)
        return made

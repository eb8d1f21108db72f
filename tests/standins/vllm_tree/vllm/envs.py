"""As in vLLM, a worker holds on to the values that it has started with."""

import os

_cached = {}


def cache_all():
    _cached.update(os.environ)


def __getattr__(name):
    if not name.startswith("VLLM_"):
        raise AttributeError(name)
    return (_cached or os.environ).get(name)

"""Joins a Ray cluster, or starts a private one."""

import logging
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
from ray._private import ray_constants, utils
from ray._private.node import Node

from tuner.runners.gpus import only_gpu_variables
from tuner.support.errors import SetupError
from tuner.support.patching import replaced, variables_set

LOCAL = "local"
# The second, despite its name, binds Ray to loopback on Linux too.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A private cluster is told of no GPU, since Ray counts AMD's by amdsmi and reads the variables in its own way."""
    with ExitStack() as stack:
        try:
            with only_gpu_variables({}):
                if address == LOCAL:
                    group = stack.enter_context(_group_that_ends_with_us())
                    stack.callback(ray.shutdown)
                    _start_private(group)
                else:
                    stack.callback(ray.shutdown)
                    ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise SetupError(f"no Ray cluster at {address}: {last_line(error)}") from None
        yield


@contextmanager
def kept_private() -> Iterator[None]:
    """Ray nodes that start inside this listen on loopback only, and report to nobody."""
    # Ray starts its dashboard process even with the dashboard and usage statistics off, and that process
    # asks the cloud providers' metadata servers where it runs. No option stops it.
    with (
        variables_set(_PRIVATE),
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        replaced(Node, "start_api_server", lambda *args, **options: None),
    ):
        yield


@contextmanager
def _group_that_ends_with_us() -> Iterator[int]:
    """Yields a new process group, whose leader kills it when its pipe from us closes, however that comes about."""
    command = ["sh", "-c", "read nothing; kill -s KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=os.setpgrp) as leader:
        yield leader.pid


def _start_private(group: int) -> None:
    # Ray ties the processes that it starts to ours, and leaves out the agents that those start in turn.
    tie_to_parent = utils.set_kill_on_parent_death_linux

    def join_group() -> None:
        os.setpgid(0, group)
        tie_to_parent()

    with kept_private(), replaced(utils, "set_kill_on_parent_death_linux", join_group):
        ray.init(LOCAL, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.ERROR)


def last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]

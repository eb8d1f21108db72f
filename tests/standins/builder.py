"""A worker's object that builds modules as aiter does, with a real FileBaton or with a model of the oldest."""

import os
import resource
import subprocess
import sys
import time
from importlib import import_module
from inspect import signature
from pathlib import Path

from tuner.measure.device_worker import failure_of

OLDEST_BATON = """
import os, time

class FileBaton:
    def __init__(self, lock_file_path):
        self.lock_file_path = lock_file_path

    def try_acquire(self):
        try:
            self.fd = os.open(self.lock_file_path, os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return False
        return True

    def wait(self):
        while os.path.exists(self.lock_file_path):
            time.sleep(0.2)

    def release(self):
        os.close(self.fd)
        os.remove(self.lock_file_path)
"""


class Builder:
    def __init__(self, utilities):
        sys.path.insert(0, str(utilities))
        self.baton = import_module("file_baton").FileBaton

    def use(self, module):
        """Builds it if need be, which lasts until the file `go` exists."""
        try:
            try:
                return _load(module)
            except ModuleNotFoundError:
                self._build(module)
                return _load(module)
        except Exception as error:
            return failure_of(error)

    def _build(self, module):
        baton = self.baton(os.path.abspath(f"lock_{module}"))
        if not baton.try_acquire():
            baton.wait()
            return
        try:
            compiler = subprocess.Popen(["sleep", "600"], preexec_fn=os.setpgrp)  # as ninja starts one
            with open("builds", "a") as file:
                print(module, compiler.pid, file=file)
            while not Path("go").exists():
                time.sleep(0.02)
            compiler.kill()
            if "broken" in module:
                print("gemm.cu:7:1: error: no such type\n1 error generated")
                cause = RuntimeError("Error building extension: ninja: FAILED\ngemm.cu:7:1: error: no such type")
                raise SystemExit(f"[aiter] build [{module}] failed !!!!!!") from cause
            Path(f"{module}.so").touch()
        finally:
            baton.release()

    def dumps(self):
        print("looking at the limits")
        return resource.getrlimit(resource.RLIMIT_CORE), os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"]

    def flood(self, secret):
        print("first", "x" * 2**20, "last")
        raise KeyError("a bug")


class RealBuilder:
    def build(self, module):
        """By aiter's own `build_module`, which fails for want of ROCm's compiler."""
        core = import_module("aiter.jit.core")
        given = {**core.get_args_of_build(module), "blob_gen_cmd": "", "srcs": [], "md_name": module}
        try:
            core.build_module(
                **{name: given[name] for name in signature(core.build_module).parameters if name in given}
            )
        except Exception as error:
            return failure_of(error)


def _load(module):
    if not Path(f"{module}.so").exists():
        raise ModuleNotFoundError(f"No module named 'aiter.jit.{module}'")
    return module

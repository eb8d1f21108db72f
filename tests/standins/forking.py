"""Starts Python processes by forking this one, which has imported torch and the other slow libraries already.

The child is a real child, with the environment, files and session that were asked for. It imports the tuner and aiter
anew. FRESH_PYTHON=1 in its environment gives a test a new interpreter, for when the imports are what it looks at.
A process that has used Ray cannot fork safely, so it starts new interpreters too.
"""

import atexit
import gc
import importlib
import inspect
import logging
import os
import runpy
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import traceback
import types

_IMPORTED_ANEW = {"tuner", "aiter", "standins", "support", "conftest", "sitecustomize"}
_PYTHONS_OWN = [path for path in sys.path if path.startswith((sys.prefix, sysconfig.get_path("stdlib")))]
_start_fresh = subprocess.Popen._execute_child


def install():
    """A library that another thread is still importing at a fork would stay half made in the child."""
    for name in ("tuner.cli", "tuner.tuning.run", "tuner.measure.device_worker", "triton", "pandas"):
        importlib.import_module(name)
    subprocess.Popen._execute_child = _start


def _start(popen, *values):
    asked = types.SimpleNamespace(**inspect.signature(_start_fresh).bind(popen, *values).arguments)
    env = dict(os.environ if asked.env is None else asked.env)
    words = [word for word in asked.args if word != "-u"] if isinstance(asked.args, list) else []
    if (
        words[:2] not in ([sys.executable, "-c"], [sys.executable, "-m"])
        or "FRESH_PYTHON" in env
        or "ray" in sys.modules
    ):
        return _start_fresh(popen, *values)
    has_begun, tell = os.pipe()
    if pid := os.fork():
        os.close(tell)
        os.read(has_begun, 1)
        os.close(has_begun)
        popen.pid, popen._child_created = pid, True
        popen._close_pipe_fds(
            asked.p2cread, asked.p2cwrite, asked.c2pread, asked.c2pwrite, asked.errread, asked.errwrite
        )
        return None
    status = 1
    try:
        kept = _forget_the_parent()  # noqa: F841 (freeing these would close files whose numbers are in use again)
        _become(asked, env)
        status = _run(*words[1:])
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status)


def _forget_the_parent():
    gc.freeze()
    atexit._clear()
    importlib._bootstrap._module_locks.clear()  # of threads that the child does not have
    loggers = [logging.root, *(logging.getLogger(name) for name in _anew(logging.root.manager.loggerDict))]
    kept = [sys.stdin, sys.stdout, sys.stderr, [logger.handlers for logger in loggers], sys.meta_path]
    kept += [sys.modules.pop(name) for name in _anew(sys.modules)]
    for logger in loggers:
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.WARNING if logger is logging.root else logging.NOTSET)
    sys.meta_path = [f for f in sys.meta_path if f.__module__.partition(".")[0] not in {*_IMPORTED_ANEW, "_pytest"}]
    sys.excepthook, sys.unraisablehook, tempfile.tempdir = sys.__excepthook__, sys.__unraisablehook__, None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return kept


def _anew(names):
    return [name for name in names if name.partition(".")[0] in _IMPORTED_ANEW or name.startswith("test_")]


def _become(asked, env):
    if asked.start_new_session:
        os.setsid()
    if asked.preexec_fn:
        asked.preexec_fn()
    os.chdir(asked.cwd or ".")
    for number, given in enumerate((asked.p2cread, asked.c2pwrite, asked.errwrite)):
        if given != -1:
            os.dup2(given, number)
    needed = sorted({2, *asked.pass_fds})
    for low, high in zip(needed, [*needed[1:], 2**16], strict=True):
        os.closerange(low + 1, high)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(n, "w", 1, errors="surrogateescape", closefd=False) for n in (1, 2))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env)
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    sys.path[:] = [os.getcwd(), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *_PYTHONS_OWN, package_root]
    sys.path_importer_cache.clear()


def _run(flag, target, *args):
    sys.argv = [flag, *args]
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
        if flag == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.modules["__main__"] = main = types.ModuleType("__main__")
            exec(target, vars(main))
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0

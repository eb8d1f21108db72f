"""What runs in a worker process."""

import ctypes
import faulthandler
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from threading import Lock

from tuner.core.outcomes import Failed, Fault
from tuner.measure.interface import RestartNeeded
from tuner.runners.worker.locks import LockWatcher

_PR_SET_PDEATHSIG = 1


def serve() -> None:
    """Is the process's main function. It is sent a factory, and then calls of the object that this makes."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(sys.argv[2]):
        return
    # Crashes are routine here, and ROCm's dump of a GPU runs to tens of gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] = "1"
    faulthandler.enable()
    connection, sending = Connection(int(sys.argv[1])), Lock()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    sys.meta_path.insert(0, watcher := LockWatcher(send))
    target = connection.recv()()
    send(connection.recv())  # tells the parent that the object is made
    while True:
        method, args, options, failed_builds = connection.recv()
        watcher.failures.update(failed_builds)
        try:
            send(getattr(target, method)(*args, **options))
        except RestartNeeded as restart:
            send(restart)
        except Exception as error:
            traceback.print_exc()
            send(RestartNeeded(Failed(Fault.INTERNAL_ERROR, f"{type(error).__name__}: {error}".splitlines()[0][:300])))

"""Answers a question of `workload/asking.py`: python -m PACKAGE QUESTION.json"""

import ctypes
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from .hooks import import_from
from .installed import described

_PR_SET_PDEATHSIG = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    question, opened = json.loads(Path(sys.argv[1]).read_bytes()), set()

    def say(**record: object) -> None:
        with open(question["answer"], "a") as file:
            file.write(json.dumps(record) + "\n")

    def note_file(event: str, args: tuple[object, ...]) -> None:
        if event == "open" and isinstance(args[0], str | Path) and not str(args[0]).endswith((".py", ".pyc")):
            opened.add(os.path.abspath(args[0]))

    if question["aiter"]:
        import_from("aiter", question["aiter"])
    say(**(found := described(question["engine"])))
    sys.addaudithook(note_file)
    try:
        for name, root in ((question["engine"], found["engine_root"]), ("aiter", found["aiter_root"])):
            if not root:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        from .rank import run

        run(question)
    except SystemExit:
        say(failure="flags")
    except Exception as error:
        traceback.print_exc()
        kind = {"SwitchedOff": "switch"}.get(
            type(error).__name__, "import" if isinstance(error, ImportError) else "run"
        )
        say(failure=kind, cause=str(error) if kind == "switch" else "".join(traceback.format_exception_only(error)))
    else:
        modules = (module for name, module in list(sys.modules.items()) if name.startswith((found["engine"], "aiter")))
        say(read=sorted({*opened, *filter(None, (vars(module).get("__file__") for module in modules))}))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # the engine's own clean-up would wait for ranks that never were


main()

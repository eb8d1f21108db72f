"""Answers in the probe's place. Its one argument says how: see `command`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

VARIABLE = "AITER_CONFIG_GEMM_A4W4"
LAYERS = {"model.layers.*.up": 512, "model.layers.*.down": 768}


def command(behaviour):
    """A launch command whose Python is this file."""
    python = Path("bin/python").absolute()
    python.parent.mkdir(exist_ok=True)
    if not python.exists():
        python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{__file__}" "$@"\n')
        python.chmod(0o700)
    return [str(python), "-m", "vllm.entrypoints.cli.main", "serve", behaviour]


def times_asked():
    return len(Path("asked").read_text().splitlines())


def _call(layer, m, behaviour, table):
    has_row = table and f",16,{LAYERS[layer]},1024," in Path(table).read_text()
    if layer.endswith("down") and {"moves": has_row, "moves for any table": table}.get(behaviour):
        return {"layer": layer, "count": 4, "kernel": "torch.mm"}
    found = "None" if behaviour == "passes over" or not table else Path(table).read_text()
    lookup = {"lookup": "get_GEMM_config", "args": {"M": m, "N": LAYERS[layer], "K": 1024}, "found": found}
    return {"layer": layer, "count": 4, **lookup, "call": {}, "by_engine": False, "variable": ""}


def main():
    question, table = json.loads(Path(sys.argv[-1]).read_text()), os.environ.get(VARIABLE)
    (behaviour,), (gfx, cu_num) = question["argv"], question["device"] or ("gfx950", 256)
    with open("asked", "a") as log:
        print(gfx, cu_num, file=log)

    def say(**record):
        with open(question["answer"], "a") as file:
            print(json.dumps(record), file=file)

    say(engine="vllm", version="9.9", engine_root=os.getcwd(), aiter_root=question["aiter"], progress="building")
    if behaviour in ("hangs", "dies"):
        Path("helper").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        print("its last words", flush=True)
        time.sleep(600) if behaviour == "hangs" else os.kill(os.getpid(), signal.SIGSEGV)
    if behaviour == "does not import" or (behaviour == "fails with tables" and table):
        say(failure="import", cause="ImportError: no such name")
        return
    say(gfx=gfx, cu_num=cu_num, model="org/Tiny", ranks="TP2", variable=VARIABLE, file=table or "stock.csv")
    for m in (16, 64):
        lost = {"layer": "model.layers.*.mixer", "count": 4, "lost": "the rest of this layer: KeyError"}
        say(tokens=m, is_decode=m == 16, calls=[*(_call(layer, m, behaviour, table) for layer in LAYERS), lost])
    say(read=[os.path.abspath("config.json")])


if __name__ == "__main__":
    main()

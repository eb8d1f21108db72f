"""Tunes the toy family, with its crashes and hangs, while the coordinator is killed again and again."""

import json
import random
import subprocess
import time
from collections import Counter
from dataclasses import dataclass

import standins
from standins.toy import soak_kind
from support import GEMM_TABLE, command, rows, write
from tuner.core.candidate import Candidate
from tuner.ops.identity import open_table

_FINAL = ("wrong", "crashed")  # a time-out is tried again by every run


@dataclass
class Findings:
    statuses: Counter
    kills: int = 0
    lost: int = 0  # finished trials that were gone after a kill, or were stored twice
    repeated: int = 0  # trials that were started again
    table_reads: int = 0
    torn: int = 0
    faulty_winners: int = 0


def stored(out):
    path = out / "state/journal.log"
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return [
        (log["study_id"], log["user_attrs"]["candidate"])
        for log in map(json.loads, whole)
        if "user_attrs" in log and "value" in log
    ]


def soak(work, shapes, trials, kills, seed=0):
    """The budget grows in four steps, so that some kills fall while tables exist and are being replaced."""
    rng, out, log = random.Random(seed), work / "out", work / "binds.log"
    space = write(work / "toy.toml", "[parameters]", 'kind = "mixed"', f"number = {list(range(1, 2 * trials))}")
    names = [f"{16 * (number + 1)}x64x256" for number in range(shapes)]
    steps = [trials * step // 4 for step in (1, 2, 3, 4)][-max(kills // 4, 2) :]
    # Kills come once a random number of trials is stored, or as a step's tables are about to be written.
    moments = sorted([*rng.sample(range(1, shapes * trials), kills - len(steps) + 1), *(shapes * s for s in steps[1:])])
    found, finished = Findings(Counter()), set()
    for budget in steps:
        while True:
            args = command("tune", *names, "--space", space, "--trials", budget, "--timeout", 2, "--out", out)
            env = standins.environment("toy", TOY_LOG=str(log))
            with subprocess.Popen(args, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as tuner:
                while tuner.poll() is None:
                    _read_table(out, shapes, found)
                    if moments and len(stored(out)) >= moments[0]:
                        time.sleep(rng.random() / 20)
                        tuner.kill()
                        break
                    time.sleep(0.02)
            found.lost += len(finished - set(stored(out)))
            finished |= set(stored(out))
            if tuner.returncode >= 0:
                assert tuner.returncode == 0
                break
            moments, found.kills = moments[1:], found.kills + 1

    found.lost += len(stored(out)) - len(finished)
    results = rows(out / "trials.csv")
    found.statuses.update(trial["status"] for trial in results)
    # A candidate that cannot be a finalist is bound once, unless its trial was cut off.
    slow = {f"{t['M']}x64x256 toy/kind=mixed/number={t['number']}" for t in results if t["status"] in _FINAL}
    binds = Counter(line.split(" ", 1)[1] for line in log.read_text().splitlines())
    found.repeated = sum(binds[name] - 1 for name in slow)
    for row in open_table(out / GEMM_TABLE).rows:
        kind, number = Candidate.parse(row.cells["kernelName"]).values().values()
        found.faulty_winners += kind == "mixed" and soak_kind(row.key.shape, number) != "good"
    return found


def _read_table(out, shapes, found):
    for path in (out / GEMM_TABLE, out / "deploy" / GEMM_TABLE):
        if path.exists():
            text = path.read_text()
            found.table_reads += 1
            found.torn += not text.endswith("\n") or text.count("\n") != shapes + 1

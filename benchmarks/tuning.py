"""Whole runs of `tune` on this GPU, each with a cold compile cache: their time, their gain, and what a budget buys.

    python benchmarks/tuning.py LLAMA_CONFIG.json [--against CHECKOUT] [--only CASE...] [--keep DIR]

LLAMA_CONFIG.json is the config.json of Llama-3.1-70B, and CHECKOUT another version of this project to compare with.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from tuner.report.text import columns
from tuner.tables.comparison import Comparison, read_comparison
from tuner.tables.directory import Tuned
from tuner.workload.models.engines import LARGEST_DECODE

HERE = Path(__file__).parent.parent
SOURCES = {"llama": ["llama_3_70b_tp8_gemm"], "r1": ["deepseek_r1_tp8_gemm", "deepseek_r1_tp8_moe"]}
DECODING = ("--tp", 8, "--engine", "atom", "--quant", "mxfp4", "--max-tokens", 64)


def tune(out: Path, *args: object, checkout: Path = HERE) -> tuple[float, str]:
    """Returns the seconds that it took, and what it printed."""
    with tempfile.TemporaryDirectory() as cache:
        command, began = [sys.executable, "-m", "tuner", "tune", "--out", out, *args], time.perf_counter()
        env = {**os.environ, "TRITON_CACHE_DIR": cache}
        done = subprocess.run(list(map(str, command)), cwd=checkout, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    if done.returncode:
        print(f"{out.name} exited with {done.returncode}:", done.stderr[-1000:], done.stdout[-1000:])
    return seconds, done.stdout


def described(out: Path, seconds: float) -> str:
    entries = Tuned.require(out).manifest.entries.values()
    gain = geometric_mean(entry.default_us / entry.us for entry in entries)
    busy = re.findall(r"the GPUs had work.*", (out / "run.log").read_text())
    trials = sum(entry.trials for entry in entries)
    return "; ".join([f"{out.name}: {seconds:.1f} s, {len(entries)} shapes, {trials} trials, {gain:.3f}x", *busy])


def decode_saving_us(out: Path) -> float:
    entries = Tuned.require(out).manifest.entries.items()
    return sum(e.default_us - e.us for key, e in entries if key.shape.batch <= LARGEST_DECODE and e.status.ships)


def whole(work: Path, name: str, against: Path | None) -> float:
    if against:
        print(described(work / f"{name}-other", tune(work / f"{name}-other", *SOURCES[name], checkout=against)[0]))
    seconds, _ = tune(work / name, *SOURCES[name])
    planned = json.loads(tune(work / name, *SOURCES[name], "--dry-run", "--json")[1])["seconds"]
    print(f"{described(work / name, seconds)}; --dry-run says {planned} s")
    return seconds


def budgeted(work: Path, seconds: float) -> None:
    taken, _ = tune(out := work / f"r1-{seconds:.0f}s", *SOURCES["r1"], "--time-budget", f"{seconds:.0f}s")
    share = decode_saving_us(out) / decode_saving_us(work / "r1")
    print(f"{described(out, taken)}; {share:.0%} of the full run's saving at decode sizes")


def seeds(work: Path, config: Path, count: int) -> None:
    runs = {"trials-64": ("--trials", 64), **{f"seed-{seed}": ("--seed", seed) for seed in range(count)}}
    rows = []
    for name, args in runs.items():
        seconds, _ = tune(work / name, config.resolve(), *DECODING, *args)
        steps = read_comparison(work / name, Comparison).steps
        print(described(work / name, seconds))
        rows.append((name, *(f"{step.before_ms:.3f} to {step.after_ms:.3f}" for step in steps)))
    print(columns(("ms at batch", *(str(step.batch) for step in steps)), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--only", nargs="+", choices=("seeds", *SOURCES), default=("seeds", *SOURCES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a directory for the runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (args.keep or Path(scratch)).resolve()
        tune(work / "first", "16x512x512", "--trials", 1)  # so that no run is the one to read torch from the disk
        if "seeds" in args.only:
            seeds(work, args.config, args.seeds)
        if "llama" in args.only:
            whole(work, "llama", args.against)
        if "r1" in args.only:
            budgeted(work, whole(work, "r1", args.against) / 3)


if __name__ == "__main__":
    main()

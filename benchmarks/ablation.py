"""What each mechanism of the search pays, by replay: the change in efficiency when it is switched off.

    python benchmarks/ablation.py [RECORDING...] [--seeds N] [--only NAME...]

A figure is the mean over the recordings and seeds, in points of efficiency, with its standard error.
"""

import argparse
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from math import isnan, nan
from pathlib import Path
from statistics import fmean, stdev

import fit
from replaying import RECORDINGS, bench_of
from threadpoolctl import threadpool_limits

from tuner.report.text import columns
from tuner.search.settings import SEARCH

SWITCHED_OFF: dict[str, dict[str, object]] = {
    "nothing": {},
    "expectation": {"slopes": (0,) * len(SEARCH.slopes), "prior_slope": 0, "slopes_weight": 1e9},
    "learnt slopes": {"slopes_weight": 1e9},
    "guessed trials": {"guessed_trials": 1},
    "mild failures": {"failure_lag": 2.0},
    "softening": {"softening": 10.0},
    "last trials": {"last_doubt": 1.0},
    "honest doubt": {"doubt": 1.0, "luck": 0.0},
    "scouts": {"scouts": 0},
    "borrowing": {"borrow_every": 3},  # its turn never comes
    "neighbours": {"neighbours": 0},
    "borrowing and neighbours": {"borrow_every": 3, "neighbours": 0},
}
CASES = ("together, 8", "together, until it stops", "alone, 16", "warm, 8")


def scores(name: str, recording: Path, seed: int) -> list[float]:
    bench = bench_of(recording)
    with threadpool_limits(1), fit.settings(fit.without(recording) | SWITCHED_OFF[name]):
        runs = [bench.together(8, seed), bench.together(None, seed), bench.one_by_one(16, seed)]
        warm = bench.warm(seed, [8]) if bench.has_layers else [nan]
    return [100 * score for score in (*map(bench.score, runs), *warm)]


def known(values: Iterable[float]) -> list[float]:
    """A recording of one layer has no warm case."""
    return [value for value in values if not isnan(value)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="*", default=RECORDINGS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=SWITCHED_OFF, default=list(SWITCHED_OFF)[1:])
    args = parser.parse_args()
    recordings, seeds = zip(*product(args.recordings, range(args.seeds)), strict=True)
    with ProcessPoolExecutor() as pool:
        usual = list(pool.map(scores, ["nothing"] * len(seeds), recordings, seeds))
        rows = [("nothing", *(f"{fmean(known(case)):.1f}" for case in zip(*usual, strict=True)))]
        for name in args.only:
            found = list(pool.map(scores, [name] * len(seeds), recordings, seeds))
            changes = [[new[i] - old[i] for new, old in zip(found, usual, strict=True)] for i in range(len(CASES))]
            rows.append((name, *(f"{fmean(c):+.1f} ± {stdev(c) / len(c) ** 0.5:.1f}" for c in map(known, changes))))
    print(columns(("switched off", *CASES), rows))


if __name__ == "__main__":
    main()

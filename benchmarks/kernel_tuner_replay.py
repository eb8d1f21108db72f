"""Kernel Tuner's strategies on a recording, through its simulation mode."""

import json
import random
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import kernel_tuner
import numpy as np

from tuner.core.candidate import Candidate

# Their own populations, of 20 or so, would use up a small budget before the strategy begins.
STRATEGIES: dict[str, dict[str, int]] = {
    "bayes_opt": {"popsize": 4},
    "genetic_algorithm": {"popsize": 6},
    "pso": {"popsize": 4},
    "dual_annealing": {},
    "simulated_annealing": {},
    "greedy_ils": {},
    "greedy_mls": {},
    "hybrid_vndx": {},
    "adaptive_tabu_greywolf": {},
}


def times_tried(times: Mapping[Candidate, float | None], strategy: str, trials: int, seed: int) -> list[float | None]:
    """In order, and None for a failure. Each parameter is given as the rank of its value."""
    described = [{"family": candidate.family, **candidate.values()} for candidate in times]
    values = {name: {found.get(name, 0) for found in described} for name in sorted(set().union(*described))}
    ranks = {
        name: {value: rank for rank, value in enumerate(sorted(seen, key=lambda value: (str(type(value)), value)))}
        for name, seen in values.items()
        if len(seen) > 1
    }
    points = {
        tuple(ranks[name][found.get(name, 0)] for name in ranks): us
        for found, us in zip(described, times.values(), strict=True)
    }
    parameters = {name: list(ranked.values()) for name, ranked in ranks.items()}
    cache = {
        "device_name": "Simulation",
        "kernel_name": "recorded",
        "problem_size": 1,
        "tune_params_keys": list(parameters),
        "tune_params": parameters,
        "objective": "time",
        "cache": {
            ",".join(map(str, point)): dict(zip(parameters, point, strict=True)) | {"time": us or "RuntimeFailedConfig"}
            for point, us in points.items()
        },
    }

    def is_recorded(chosen: dict[str, int]) -> bool:
        return tuple(chosen[name] for name in parameters) in points

    random.seed(seed)
    np.random.seed(seed)  # Kernel Tuner draws from the global generator
    with tempfile.TemporaryDirectory() as work, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (path := Path(work, "cache.json")).write_text(json.dumps(cache))
        results, _ = kernel_tuner.tune_kernel(
            "recorded",
            "__global__ void recorded() {}",
            1,
            [],
            parameters,
            restrictions=is_recorded,
            strategy=strategy,
            strategy_options={"max_fevals": trials, **STRATEGIES[strategy]},
            cache=str(path),
            simulation_mode=True,
            quiet=True,
        )
    tried = dict.fromkeys(tuple(result[name] for name in parameters) for result in results)
    return [points[point] for point in tried if point in points]

"""How the winners of runs compare with those of a first run, raced again on this GPU on one timer.

python benchmarks/winners.py FIRST OTHER...
"""

import sys
from statistics import geometric_mean

from kernels import winners

from tuner.core.settings import Settings
from tuner.measure.device_worker import DeviceWorker
from tuner.ops.registry import family_types


def main(first: str, *others: str) -> None:
    worker = DeviceWorker(family_types(), Settings(), 0)
    print(f"{worker.machine.device}: time over that of {first}")
    theirs = winners(first)
    for other in others:
        ratios = {}
        for shape, winner in winners(other).items():
            if theirs[shape] == winner:
                ratios[shape] = 1.0
            else:
                old, new = worker.race(shape, [theirs[shape], winner])
                ratios[shape] = new.us / old.us
        worst, mean = max(ratios, key=ratios.get), geometric_mean(ratios.values())
        print(f"{other}: {mean:.4f} in geometric mean over {len(ratios)} shapes; {ratios[worst]:.2f} at {worst}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The gain of aiter's tuned Triton GEMMs over their stock configurations, from the final races of finished runs.

python benchmarks/triton_stock.py DIRECTORY...
"""

import sys
from pathlib import Path
from statistics import geometric_mean

from tuner.core.table import Key
from tuner.support.errors import InputError
from tuner.tables.directory import Tuned


def show(directory: Path) -> None:
    manifest = Tuned.require(directory).manifest
    device = manifest.run.device.name if manifest.run else "no device"
    trials = sum(entry.trials for entry in manifest.entries.values())
    print(f"{directory}: {device}, {len(manifest.entries)} shapes, {trials} trials\n")
    print("| Shape | Family | Stock, us | Tuned, us | Gain | 95% interval | torch or other default, us |")
    print("|---|---|---:|---:|---:|---|---:|")
    ratios = []
    for key in sorted(manifest.entries, key=Key.order):
        entry = manifest.entries[key]
        default = f"{entry.default_us:.1f}" if entry.default_us else ""
        for family in entry.triton or ["none of aiter's passed"]:
            if gain := entry.triton_gains.get(family):
                ratio, low, high = gain.speedup
                ratios.append(ratio)
                figures = f"{gain.before_us:.1f} | {gain.after_us:.1f} | {ratio:.2f}x | {low:.2f} to {high:.2f}"
            else:
                figures = "does not run, or is wrong | | |"
            print(f"| {key.shape} | {family} | {figures} | {default} |")
    if ratios:
        spread = f"from {min(ratios):.2f}x to {max(ratios):.2f}x"
        print(f"\nGeometric mean of {len(ratios)}: {geometric_mean(ratios):.2f}x, {spread}\n")
    else:
        print("\nNo stock configuration raced here. On NVIDIA, tune with --aiter-triton.\n")


if __name__ == "__main__":
    try:
        for name in sys.argv[1:] or sys.exit(__doc__):
            show(Path(name))
    except InputError as error:
        sys.exit(f"error: {error}")

"""2,000 trials with 5% crashes, 1% hangs and 5% wrong kernels, and 20 kills of the coordinator.

PYTHONPATH=tests python benchmarks/soak.py
"""

import sys
import tempfile
from pathlib import Path

from standins.soak import soak

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        found = soak(Path(work), shapes=10, trials=200, kills=20)
    print(found)
    sys.exit(bool(found.lost or found.torn or found.faulty_winners or found.repeated > found.kills))

"""The time that `run` adds to a server's start, with 100 of an aiter's own gfx950 rows in each table.

python benchmarks/start.py AITER_TREE
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_table
from tuner.core.table import Table
from tuner.ops.registry import aiter_operations


def seconds(tree, directory, cache):
    words = ["-m", "tuner", "run", directory, "--aiter", tree.root, "--cache", cache, "--", "true"]
    began = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    tree = AiterTree.at(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as work:
        for op in aiter_operations():
            rows = [row for row in shipped_table(op.table, tree).rows if row.key[:2] == ("gfx950", 256)]
            Path(work, op.table.file_name).write_text(Table(op.table, tuple(rows[:100])).render())
        for name in ("cold", "warm"):
            print(f"{name}: {median(seconds(tree, work, f'{work}/cache{number}') for number in range(5)):.2f} s")


if __name__ == "__main__":
    main()

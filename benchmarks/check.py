"""The CPU time and the memory of `check` on a large table, made of the rows that an aiter ships with other sizes.

python benchmarks/check.py AITER_TREE [--op a4w4] [--rows 1000000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_table
from tuner.ops.registry import op_named
from tuner.support.csv_files import render_rows


def rows_of(fmt, tree):
    """Round after round of the shipped rows, each round with a wider layer and with times of its own."""
    shipped = [row.cells for row in shipped_table(fmt, tree).rows if row.key.gfx == "gfx950" and not row.key.fallback]
    size = fmt.shape_type.SIZES[1]
    for turn in count():
        for index, cells in enumerate(shipped):
            cells = {**dict.fromkeys(fmt.integer_columns, "0"), **cells, "us": f"{turn + 1}.{index}"}
            cells[size] = str(int(cells[size]) + turn * 2**20)
            yield [cells.get(column, "") for column in fmt.columns]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aiter", type=Path)
    parser.add_argument("--op", default="a4w4")
    parser.add_argument("--rows", type=int, default=1_000_000)
    args = parser.parse_args()
    fmt = op_named(args.op).table
    with tempfile.TemporaryDirectory() as scratch:
        table, said = Path(scratch, fmt.file_name), Path(scratch, "said.txt")
        with table.open("w") as file:
            file.write(render_rows([fmt.columns]))
            file.writelines(render_rows([row]) for row in islice(rows_of(fmt, AiterTree.at(args.aiter)), args.rows))
        with said.open("w") as output:
            command = [sys.executable, "-m", "tuner", "check", table, "--aiter", args.aiter]
            _, _, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        print(said.read_text().splitlines()[-1])
        seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
        print(f"{fmt.op}, {table.stat().st_size / 1e6:.0f} MB: {seconds:.1f} CPU seconds, {megabytes:.0f} MB of memory")


if __name__ == "__main__":
    main()

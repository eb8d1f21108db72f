"""Prints the share of an aiter's shipped winners that our spaces hold, for each table, device and type.

    python benchmarks/shipped_winners.py AITER_TREE [--op NAME] [--lacking]

It needs no GPU, and takes FlyDSL to be installed.
"""

import argparse
from pathlib import Path

from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.core.table import GFX_BY_CU_NUM, Row
from tuner.ops.registry import aiter_operations, op_named
from tuner.report.text import columns
from tuner.search.spaces import Share, share_held, shipped_winners


def kind_of(row: Row) -> str:
    shape = row.key.shape
    cells = (cell.rpartition(".")[2] for column, cell in shape.cells().items() if column not in shape.SIZES)
    return " ".join(cells)


def figures(share: Share) -> tuple[object, ...]:
    return share.held, share.total, f"{share.held / share.total:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--op", help="only this operation")
    parser.add_argument("--lacking", action="store_true", help="also list the rows whose winner we lack")
    args = parser.parse_args()
    tree, lines, lacking = AiterTree.at(args.tree), [], []
    for op in [op_named(args.op)] if args.op else aiter_operations():
        for cu_num, gfx in GFX_BY_CU_NUM.items():
            machine = Machine(Device(gfx, cu_num), aiter=tree, has_flydsl=True)
            if not (rows := shipped_winners(machine, op.table)):
                continue
            whole, device = share_held(machine, rows), f"{gfx}, {cu_num} CU"
            lines.append((op.name, device, "all", *figures(whole)))
            for kind in sorted(kinds) if len(kinds := set(map(kind_of, rows))) > 1 else ():
                total = sum(kind_of(row) == kind for row in rows)
                lines.append(("", "", kind, *figures(Share(total, [r for r in whole.lacking if kind_of(r) == kind]))))
            lacking += [(row, [row.cells[name] for name in op.table.kernel_columns]) for row in whole.lacking]
    print(columns(("operation", "device", "type", "held", "shipped", "share"), lines))
    for row, names in lacking if args.lacking else ():
        print(row.origin, row.key.shape, *names)


if __name__ == "__main__":
    main()

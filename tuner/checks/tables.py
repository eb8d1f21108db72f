"""Checks a table, and mends what can be mended without measuring."""

from itertools import count
from pathlib import Path
from shutil import copyfile

from tuner.aiter.tree import AiterTree
from tuner.checks.collisions import collision_findings
from tuner.checks.finding import Finding
from tuner.checks.gemm_rows import gemm_findings, ignores_split
from tuner.checks.moe_rows import moe_findings, unreachable_findings
from tuner.checks.spelling import spelling_findings
from tuner.csv_files import CsvFile, read_csv, render_csv
from tuner.files import write_text
from tuner.tables.formats import GEMM
from tuner.tables.table import KNOWN_COLUMNS, Row, Table, format_of, parse_row


def check_table(path: Path, tree: AiterTree | None) -> tuple[list[Finding], int]:
    """The findings in order of line, and how many rows there are."""
    if path.is_file() and not path.stat().st_size:
        return [Finding(f"{path}:1", "aiter raises on an empty file", "write the header, or delete the file")], 0
    file = read_csv(path, KNOWN_COLUMNS)
    fmt, header = format_of(file), f"{path}:{file.header_line}"
    needed = ("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns, "splitK" if fmt is GEMM else "ksplit")
    if missing := [column for column in needed if column not in file.columns]:
        is_list = not set(fmt.choice_columns) & set(file.columns)
        remedy = "this is a list of shapes: tune it" if is_list else "add it"
        return [Finding(header, f"missing column {', '.join(missing)}", remedy)], len(file.records)

    rows, findings = _parse(file)
    findings += spelling_findings(file, fmt, rows)
    table = Table(fmt, tuple(rows.values()))
    findings += collision_findings(table, tree)
    findings += () if fmt is GEMM else unreachable_findings(table, tree)
    for row in rows.values():
        findings += (gemm_findings if fmt is GEMM else moe_findings)(row, tree)
    if fmt is GEMM and (absent := [column for column in ("gfx", "us") if column not in file.columns]):
        cause = f"without {' and '.join(absent)} the table works alone, but not in a list with aiter's own"
        findings.append(Finding(header, cause, "deploy one file, made by aiter-tuner merge", is_error=False))
    return sorted(findings, key=lambda finding: int(finding.origin.rpartition(":")[2])), len(file.records)


def _parse(file: CsvFile) -> tuple[dict[int, Row], list[Finding]]:
    rows, findings = {}, []
    for record in file.records:
        origin = f"{file.path}:{record.line}"
        try:
            rows[record.line] = parse_row(format_of(file), record, origin)
        except ValueError as error:
            findings.append(Finding(origin, str(error), "mend the row, or delete it"))
    return rows, findings


def fix_table(path: Path, tree: AiterTree | None) -> Path | None:
    """Returns where the old file is kept; None, with nothing changed, if a row has cells that no column names."""
    file = read_csv(path, KNOWN_COLUMNS)
    if any(record.fault for record in file.records):
        return None
    rows = _parse(file)[0]
    fastest = Table(format_of(file), tuple(rows.values())).fastest().by_key
    mended = []
    for record in file.records:
        if not (row := rows.get(record.line)):
            mended.append(record.cells)
        elif fastest[row.key] is row:
            mended.append({**row.cells, **({"splitK": "0"} if ignores_split(row, tree) else {})})
    names = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
    backup = copyfile(path, next(name for name in names if not name.exists()))
    write_text(path, render_csv(file.columns, mended))
    return backup

"""An update changes only the lines that it must."""

import difflib
import os
import re
import shutil
import stat
from dataclasses import dataclass, replace
from pathlib import Path

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from standins import AITER_TREE
from support import (
    ASM,
    FP4,
    GEMM_HEADER,
    GEMM_TABLE,
    MOE_HEADER,
    cli,
    cli_json,
    contents,
    gemm_row,
    moe_row,
    recording,
    rows,
    write,
)
from tuner.core.table import Key, Row
from tuner.ops.identity import open_table
from tuner.ops.registry import aiter_operations, operations
from tuner.support import files
from tuner.support.errors import InputError
from tuner.tables.check.fixing import fix_table
from tuner.tables.directory import Tuned
from tuner.tables.dispatch import Route
from tuner.tables.writing import update_table, write_tuned
from tuner.tuning.output import Output

NOTES = ["", "-5% vs default", "=A1", "a, b; c|d", 'the "fast" one', "two\nlines", "naïve", "1,5"]
BETWEEN = ["", "# decode sizes", '# a 5" tile, "never closed', "#gfx950,256,1,2,3", "EMPTY", "HEADER"]


@dataclass
class Spelling:
    separator: str
    newline: str
    padding: str
    quotes_all: bool
    decimal_comma: bool

    def line(self, cells):
        return self.separator.join(map(self.cell, cells)) + self.newline

    def cell(self, text):
        if self.decimal_comma and self.separator != "," and text.replace(".", "").isdigit():
            text = text.replace(".", ",")
        if self.quotes_all or any(character in text for character in (self.separator, '"', "\n")):
            return '"' + text.replace('"', '""') + '"'
        return f"{self.padding}{text}{self.padding}"


SPELLINGS = st.builds(
    Spelling,
    st.sampled_from(",,;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", " "]),
    st.booleans(),
    st.booleans(),
)


def tuned_row(op, batch, kernel):
    fmt, key = op.table, Key("gfx950", 256, op.examples[0].with_batch(batch))
    choice = dict.fromkeys(fmt.choice_columns, "x") | dict.fromkeys(fmt.integer_columns, "0")
    return Row(key, {**key.cells(), **choice, **dict.fromkeys(fmt.kernel_columns, kernel), "us": f"{batch}.5"})


@settings(max_examples=150)
@given(op=st.sampled_from(operations()), spelling=SPELLINGS, data=st.data())
def test_updating_any_table_in_any_spelling_keeps_every_other_line(op, spelling, data):
    columns = [column for column in op.table.columns if column != "gfx" or data.draw(st.booleans())]
    columns = data.draw(st.permutations([*columns, "notes", ""]))
    header = spelling.line(map(data.draw(st.sampled_from([str, str.upper])), columns))
    lines, places, notes = [data.draw(st.sampled_from(["", f"From Tuesday{spelling.newline}"])), header], {}, {}
    for batch in data.draw(st.lists(st.integers(1, 9), unique=True, max_size=4)):
        for other in data.draw(st.lists(st.sampled_from(BETWEEN), max_size=1)):
            whole = {"EMPTY": spelling.line([""] * len(columns)), "HEADER": header if columns[0] else ""}
            lines.append(whole.get(other, other + spelling.newline))
        row = tuned_row(op, batch, "old")
        notes[row.key], places[row.key] = data.draw(st.sampled_from(NOTES)), len(lines)
        cells = {**row.cells, "notes": notes[row.key], "": "kept"}
        lines.append(spelling.line(cells.get(column, "") for column in columns))
    mark, text = data.draw(st.sampled_from(["", "\ufeff"])), "".join(lines)
    path = Path(op.table.file_name)
    path.write_bytes(
        (mark + (text if not places or data.draw(st.booleans()) else text.removesuffix(spelling.newline))).encode()
    )

    before = open_table(path, op)
    batches = data.draw(st.dictionaries(st.integers(1, 12), st.booleans(), min_size=1, max_size=4))
    old = {key.shape.batch for key in places}
    add = [tuned_row(op, batch, "new" if batch in old else "fresh") for batch, is_added in batches.items() if is_added]
    drop = [tuned_row(op, batch, "").key for batch, is_added in batches.items() if not is_added]
    wanted = before.updated(add, drop)
    after = update_table(path, wanted, before)

    name = op.table.kernel_name
    assert [(r.key, name(r.cells), r.cells["us"]) for r in after.rows] == [
        (r.key, name(r.cells), r.cells["us"]) for r in wanted.rows
    ]
    rest = path.read_bytes().decode().removesuffix(spelling.newline) + spelling.newline
    assert rest.startswith(mark)
    rest, touched = rest.removeprefix(mark), {index: key for key, index in places.items() if key.shape.batch in batches}
    rest, added = re.subn(r"[^\r\n]*fresh[^\r\n]*" + spelling.newline, "", rest)
    assert added == sum(row.key not in places for row in add)
    for index, line in enumerate(lines):
        if index not in touched:
            assert rest.startswith(line) or (not rest and line == spelling.newline)
            rest = rest.removeprefix(line)
        elif (key := touched[index]) not in drop:
            note, unnamed = spelling.cell(notes[key]), spelling.cell("kept")
            end = rest.index(spelling.newline, rest.index(note) + len(note)) + len(spelling.newline)
            assert note in rest[:end] and unnamed in rest[:end] and "new" in rest[:end]
            rest = rest[end:]
    assert rest == ""


def changed_lines(old, new):
    return [
        line for line in list(difflib.unified_diff(old.splitlines(True), new.splitlines(True)))[2:] if line[0] in "+-"
    ]


def profile(*sizes):
    return write("profile.csv", GEMM_HEADER, *(gemm_row(m, 4096, 512, ASM("64x128"), us=4.5) for m in sizes))


def test_a_new_row_is_one_line_and_the_users_cells_are_not_escaped_anywhere():
    lines = [f"{GEMM_HEADER},notes,", "# prefill", f"{gemm_row(64)},-5% vs default,x", f"{gemm_row(16)},,"]
    table = write("team.csv", *lines)
    said = cli("tune", "--replay", profile(32), "-o", table).stderr
    assert table.read_text().splitlines()[:-1] == lines and rows(table)[-1]["M"] == "32"
    assert "team.csv keeps its spelling, in which aiter would read 4 rows, not 3" in said
    cli("merge", table, "-o", "merged.csv")
    cli("deploy", "team.tuning", "--aiter", AITER_TREE)
    for derived in ("merged.csv", f"team.tuning/deploy/{GEMM_TABLE}"):
        assert list(pandas.read_csv(derived)["M"])[:3] == [64, 16, 32] and rows(derived)[0]["notes"] == "-5% vs default"


def test_what_we_write_ourselves_stays_text():
    table = write("t.csv", GEMM_HEADER, gemm_row(16))
    cli("tune", "--replay", write("a4w4.csv", GEMM_HEADER, gemm_row(32, name="=cmd()")), "-o", table)
    assert rows(table)[1]["kernelName"] == "'=cmd()"


def test_one_new_row_in_aiters_own_tables_is_one_line(real):
    for op in aiter_operations():
        path = Path(shutil.copyfile(real[0] / "aiter/configs" / op.table.file_name, op.table.file_name))
        old, table = path.read_bytes(), open_table(path)
        if table.rows and len(table.by_key) == len(table.rows):
            key = table.rows[0].key._replace(shape=table.rows[0].key.shape.with_batch(77777))
            update_table(path, table.updated([Row(key, {**table.rows[0].cells, **key.cells()})]), table)
            # Where the last line has no ending, it gains one.
            assert len(changed_lines(old.decode().removesuffix("\n") + "\n", path.read_bytes().decode())) == 1


def test_rows_keep_their_order_and_a_column_its_way_of_saying_true():
    gelu, silu = (moe_row(types=FP4.replace("Silu", act).replace(",1,0", ",True,False")) for act in ("Gelu", "Silu"))
    table = open_table(path := write("t.csv", MOE_HEADER, silu, gelu))
    key = table.rows[0].key._replace(shape=table.rows[0].key.shape.with_batch(1))
    update_table(path, table.updated([Row(key, {**table.rows[0].cells, **key.cells()})]), table)
    assert path.read_text().splitlines()[1:] == [silu, gelu, silu.replace(",16,", ",1,")]
    assert list(pandas.read_csv(path)["use_g1u1"]) == [True] * 3


def test_a_sorted_table_stays_sorted_unless_the_new_row_could_hide_an_old_one():
    table = open_table(path := write("t.csv", MOE_HEADER, moe_row(4), "# prefill", moe_row(64)))
    for token, act in ((16, "Silu"), (1, "Silu"), (64, "Gelu")):
        (row,) = open_table(write("new.csv", MOE_HEADER, moe_row(token, types=FP4.replace("Silu", act)))).rows
        table = update_table(path, table.updated([row]), table)
    *ordered, last = path.read_text().splitlines()[1:]
    assert ordered == [moe_row(1), moe_row(4), moe_row(16), "# prefill", moe_row(64)] and "Gelu" in last


def test_a_column_is_added_only_where_the_new_row_would_mean_something_else_without_it():
    old = [GEMM_HEADER.removeprefix("gfx,").replace(",us,", ",when,"), gemm_row(16).removeprefix("gfx950,")]
    table = write("t.csv", *old)
    cli("tune", "--replay", profile(32), "-o", table)
    assert table.read_text().splitlines()[:2] == old and rows(table)[1]["when"] == ""
    table = write("u.csv", *old)
    assert "needs the column gfx" in cli("tune", "--replay", recording("r.csv", [(16, 512)]), "-o", table).stderr
    assert table.read_text().splitlines()[:2] == [f"{old[0]},gfx", f"{old[1]},gfx950"]
    assert rows(table)[1]["gfx"] == "sm90"


def test_an_update_that_aiter_would_misread_is_refused():
    table = open_table(path := write("t.csv", GEMM_HEADER, gemm_row(16)))
    key = table.rows[0].key._replace(gfx="na")
    with pytest.raises(InputError, match="left as it was, since aiter would read gfx"):
        update_table(path, table.updated([Row(key, {**table.rows[0].cells, "gfx": "NA"})]), table)
    assert len(rows(path)) == 1


def test_dispatch_csv_keeps_its_lines_through_tuning_deploying_and_a_new_operation():
    cli("tune", "16x512x1024", "--replay", recording("r.csv"), "--trials", 2)
    header, row = Path("out/dispatch.csv").read_text().splitlines()
    lines = [f"{header},why", "# by hand", f"{row},-3% at most"]
    path = write("out/dispatch.csv", *lines)
    cli("deploy", "out")
    assert path.read_text().splitlines() == lines
    cli("tune", "64x512x1024", "--replay", "r.csv", "--trials", 2)
    assert path.read_text().splitlines()[:-1] == lines

    before, old = Tuned.read(Path("out")), path.read_text()
    routes = {Key("sm90", 64, op.examples[0]): Route("a/b=1", "1.5", "", "") for op in operations()}
    write_tuned(Path("out"), replace(before, routes=before.routes | routes), before)
    assert Tuned.read(Path("out")).routes == before.routes | routes
    assert [line for line in changed_lines(old, path.read_text()) if line[0] == "-"] == [f"-{lines[0]}\n"]


def test_fix_touches_only_the_lines_at_fault():
    lines = [f"{GEMM_HEADER},,notes", f"#{gemm_row(8)},,", "", f'{gemm_row("16.0")},x,"-5%"']
    table = write("t.csv", *lines, f'{gemm_row(32, split="0.0")},y,"=1"')
    (finding,) = cli_json("check", table, "--fix")["findings"]
    assert table.read_text().splitlines() == [*lines, f'{gemm_row(32)},y,"=1"']
    assert (finding["line"], finding["level"]) == (2, "warning")


@pytest.mark.parametrize("command", ["tune --replay profile.csv -o link.csv", "check link.csv --fix"])
def test_a_link_is_followed_and_mode_and_owner_are_kept(command):
    table = write("team/t.csv", GEMM_HEADER, gemm_row(16, split=2))
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(table, *owner)
    table.chmod(0o640)
    Path("link.csv").symlink_to(table)
    old, _ = table.read_text(), profile(32)
    cli(*command.split())
    assert Path("link.csv").is_symlink() and table.read_text() != old
    for state in map(os.stat, [table, *Path().glob("*.bak")]):
        assert (stat.S_IMODE(state.st_mode), state.st_uid, state.st_gid) == (0o640, *owner)


@pytest.mark.parametrize(("out", "path"), [("t.csv", "t.csv"), ("out", f"out/{GEMM_TABLE}")])
def test_rows_that_someone_appends_during_the_run_survive(out, path, monkeypatch):
    table, theirs = write(path, GEMM_HEADER, gemm_row(16)), [gemm_row(8), gemm_row(64, us=1.0)]
    write_results = Output.write_tables

    def append_and_write(*args):
        write(table, *table.read_text().splitlines(), *theirs)
        write_results(*args)
        return write_results(*args)

    monkeypatch.setattr(Output, "write_tables", append_and_write)
    said = cli("tune", "--replay", profile(32, 64), "-o", out, "--aiter", AITER_TREE).stderr
    assert table.read_text().splitlines()[3:] == theirs
    assert [row["M"] for row in rows(table)] == ["16", "32", "8", "64"]
    assert said.count(f"{path}: someone else wrote the row of 64x4096x512") == 1
    assert rows(next(Path().glob(f"*/deploy/{GEMM_TABLE}")))[:4] == rows(table)


def test_a_line_appended_while_the_new_file_is_being_written_survives():
    path, late = write("t.txt", "a"), ["late"]

    def edit(lines):
        write(path, *path.read_text().splitlines(), *late)
        late.clear()
        return "".join(lines) + "ours\n"

    files.edit_text(path, edit)
    assert path.read_text() == "a\nlate\nours\n"


def test_a_backup_is_whole_or_absent_and_the_error_names_it(monkeypatch):
    table = write("t.csv", GEMM_HEADER, gemm_row(split="0.0"))
    before = contents(".")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert "t.csv.bak: No space left" in cli("check", table, "--fix", code=2).stderr
    assert "merged.csv: No space left" in cli("merge", table, "-o", "merged.csv", code=2).stderr
    assert contents(".") == before


def test_an_earlier_backup_is_kept():
    table, older = write("t.csv", GEMM_HEADER, gemm_row(split="0.0")), write("t.csv.bak", "older")
    assert fix_table(table, None) == Path("t.csv.bak1") and older.read_text() == "older\n"


@pytest.mark.parametrize(("out", "path"), [("t.csv", "t.csv"), ("out", f"out/{GEMM_TABLE}")])
def test_a_replay_neither_removes_nor_replaces_a_row_that_was_measured_live(out, path):
    live = [GEMM_HEADER, gemm_row(16, us=59.6), gemm_row(32, us=59.6), gemm_row(64, name=ASM("64x128"), us=85.1)]
    table = write(path, *live)

    def replay(tile, us):
        recorded = [f"gfx950,256,{m},4096,512,aiter_asm,{ASM(tile)},0,ok,0.001,{us}" for m in (16, 32, 64, 128)]
        default = "gfx950,256,32,4096,512,aiter_asm,,,ok,0.001,1.0"
        write("r.csv", "gfx,cu_num,M,N,K,family,kernelName,splitK,status,rel_err,us", *recorded, default)
        return cli("tune", "--replay", "r.csv", "--all", "-o", out).stderr

    for tile, us in (("64x128", "85.1"), ("256x256", "70.0")):  # only its own row follows the recording
        assert replay(tile, us).count("does not come from a replay, so it stays") == 3
        assert table.read_text().splitlines()[:4] == live
        assert [(row["kernelName"], row["us"]) for row in rows(table)[3:]] == [(ASM(tile), us)]


OVERWRITING = [
    "report out -o out/dispatch.csv",
    "report out -o link",
    "report out -o hard",
    "report out -o out/state/journal.log",
    "report t.tuning -o t.csv",
    "tune --replay profile.csv -o out -o2 out/dispatch.csv",
    "tune --replay profile.csv -o new -o2 new/manifest.json",
    "tune --replay profile.csv -o new -o2 out/trials.csv",
    "tune --replay profile.csv -o new -o2 ./profile.csv",
    "tune --replay profile.csv -o t.csv -o2 t.tuning/trials.csv",
    "tune --replay profile.csv -o profile.csv",
    "tune --replay out/trials.csv -o out",
    f"tune --replay profile.csv -o out/deploy/{GEMM_TABLE}",
    "shapes 16x64x256 -o out/deploy",
    "export moe -o moe/tuned_fmoe.csv",
    "export moe/tuned_fmoe.csv -o out/env.sh",
    f"merge t.csv -o out/{GEMM_TABLE}",
    f"merge t.csv -o out/deploy/{GEMM_TABLE}",
    f"merge t.csv --aiter aiter -o aiter/aiter/configs/{GEMM_TABLE}",
]


def test_no_output_flag_overwrites_an_input_or_a_runs_own_file():
    for out in ("out", "t.csv"):
        cli("tune", "--replay", profile(32), "-o", out)
    write("moe/tuned_fmoe.csv", MOE_HEADER, moe_row())
    shutil.copytree(AITER_TREE, "aiter")
    Path("link").symlink_to("out/manifest.json")
    os.link("out/trials.csv", "hard")
    before = contents(".")
    for command in OVERWRITING:
        assert "name another" in cli(*command.split(), code=2).stderr, command
        assert contents(".") == before, command
    cli("report", "out", "-o", "out/page.html")
    cli("export", "moe", "-o", "moe/cfg_2stages.py")


def test_an_output_that_is_no_plain_file_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    files.write_text(Path("pipe"), "text")
    assert os.read(reader, 10) == b"text" and Path("pipe").is_fifo()
    os.close(reader)

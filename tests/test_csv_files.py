import csv
import gzip
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import GEMM_HEADER, cli, gemm_row, write
from tuner.ops.identity import open_table
from tuner.support import csv_files, files
from tuner.support.errors import InputError

CLEAN = f"{GEMM_HEADER}\n{gemm_row(16)}\n{gemm_row(32, us=6.25)}\n"
HEADER, BODY = CLEAN.split("\n", 1)
SAVED = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "upper case": f"{HEADER.upper()}\n{BODY.replace('gfx', 'GFX')}",
    "titles in words": CLEAN.replace("cu_num", "Cu Num").replace("kernelName", "Kernel Name"),
    "comment": f"{HEADER}\n#decode sizes\n{BODY}",
    "padded": CLEAN.replace(",", " , "),
    "empty rows": f"\n{HEADER}\n,,,,\n{BODY}\n\n",
    "trailing comma": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "title": f"Tuned on Tuesday, by M\n{CLEAN}",
    "floats": CLEAN.replace(",4096,", ",4096.0,"),
    "thousands": CLEAN.replace(",4096,", ',"4,096",'),
    "thousands with spaces": CLEAN.replace(",4096,", ",4 096,"),
    "thousands with points": CLEAN.replace(",", ";").replace(".", ",").replace(";4096;", ";4.096;"),
}


def read(text):
    path = write("table.csv")
    path.write_bytes(text.encode())
    return [(row.key, row.cells) for row in open_table(path).rows]


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(name):
    assert read(SAVED[name]) == read(CLEAN)


def test_a_table_that_was_copied_with_its_fence_is_read():
    assert read(f"```csv\n{CLEAN}```\n") == read(CLEAN)


def test_a_size_in_scientific_notation_is_read_where_it_has_all_its_digits():
    assert read(CLEAN.replace(",32,", ",3.2E+01,").replace(",4096,", ",4.096000e+03,")) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "table.csv:1: the file is empty"),
        ("x,y\n1,2\n", "no header row"),
        (CLEAN.replace(",K,", ",depth,"), "table.csv:1: missing column K"),
        (CLEAN.replace(",32,", ",3.5,"), "table.csv:3: M must be a positive whole number"),
        (CLEAN.replace(",32,", ",8.000,"), "table.csv:3: M must be"),
        (CLEAN.replace(",4096,", ",4.10E+03,"), "table.csv:2: N must be .* may be rounded"),
        (CLEAN.replace(",32,", ",3.25E+01,"), "table.csv:3: M must be"),
        ("M,N,K,cu_num,kernelName\n#DIV/0!,64,64,256,f4gemm\n", "table.csv:2: M must be"),
        ("M,N,K,cu_num,kernelName\n#N/A,64,64,256,f4gemm\n", "table.csv:2: M must be"),
        (CLEAN.replace(",_ZN", ',"_ZN', 1), "table.csv:2: a quote is never closed"),
        (CLEAN.replace("0.0\n", "0.0,7\n"), "table.csv:2: 13 cells under 12 columns"),
    ],
)
def test_bad_input_names_the_place_and_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_table_past_the_limit_is_refused():
    with pytest.raises(InputError, match="limit of 2,000,000 rows"):
        read(CLEAN + "x\n" * (csv_files.MAX_ROWS + 100))


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")))
def test_written_text_never_starts_a_formula_and_is_not_lost(text):
    ((cell, _),) = list(csv.reader(io.StringIO(csv_files.render_csv(["a", "b"], [{"a": f"={text}x"}]))))[1:]
    assert cell == f"'={text}x"


def test_a_gzipped_table_is_read_up_to_the_limit_and_never_changed(monkeypatch):
    path = Path("table.csv.gz")
    path.write_bytes(gzip.compress(CLEAN.encode()))
    assert cli("shapes", path).stdout.split() == ["16x4096x512", "32x4096x512"]
    assert "1 exact" in cli("coverage", path, "32x4096x512").stdout
    path.write_bytes(packed := gzip.compress(SAVED["padded"].encode()))
    assert "unpack it first" in cli("check", path, "--fix", code=2).stderr and path.read_bytes() == packed
    monkeypatch.setattr(files, "MAX_BYTES", len(CLEAN) - 1)
    assert "larger than the limit" in cli("shapes", path, code=2).stderr

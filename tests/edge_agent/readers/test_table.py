import pytest

from edge_agent.errors import BadInput
from edge_agent.readers.table import plain_number, read_table

CLEAN = "depth,label\n1,café\n2,tug\n"


def content(path):
    table = read_table(path, "label")
    assert table.column("LABEL") == 1
    return [[cell.strip() for cell in cells] for _, cells in table.rows()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings(write, encoding):
    assert content(write(CLEAN, encoding)) == [["1", "café"], ["2", "tug"]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n,\n\n"),
        "sep=:\n" + CLEAN.replace(",", ":"),
        "Soundings, leg 2, March\n\n" + CLEAN,
        "Soundings;\n" + CLEAN.replace(",", ";"),
        "# " + CLEAN + "# the end\n",
        '" Depth "," Label"\n"1","café"\n"2","tug"',
        "depth,label\n1,café\ndepth,label\n2,tug\n",
    ],
)
def test_layouts(write, text):
    assert content(write(text)) == [["1", "café"], ["2", "tug"]]


def test_a_data_row_is_never_taken_for_the_header(write):
    assert read_table(write("a,b,kind\n1,2,target\n"), "target").header == ("a", "b", "kind")


def test_lines_are_counted_as_an_editor_counts_them(write):
    table = read_table(write('Title\n\na,label\n1,"two\nlines"\n\n2,x\n'), "label")
    assert [line for line, _ in table.rows()] == [4, 7]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,label\n1,5,x\n", "line 2: 3 cells"),
        ('a,label\n1,"x\n2,y\n', "line 2: a stray or unclosed quote"),
        ("a,label,Label\n1,x,y\n", "columns 2 .* and 3"),
        (b"PK\x03\x04...", "save it as CSV"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "not text"),
        ("\n\n", "is empty"),
    ],
)
def test_refusals_name_the_cause(write, text, cause):
    with pytest.raises(BadInput, match=cause):
        content(write(text))


@pytest.mark.parametrize(
    ("cell", "mark", "expected"),
    [
        ("1,234.5", ".", "1234.5"),
        ("1.234,5", ",", "1234.5"),
        ("1\xa0234,5", ",", "1234.5"),
        ("−1,5E-3", ",", "-1.5E-3"),
        ("TRUE", ".", "1"),
        ("1,5", ".", None),
        ("0.125", ",", None),
        ("nan", ".", None),
        ("", ".", None),
    ],
)
def test_numbers(cell, mark, expected):
    assert plain_number(cell, mark) == expected

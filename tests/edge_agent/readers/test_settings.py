import pytest

from edge_agent.errors import BadInput
from edge_agent.readers.settings import read_toml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_settings_as_windows_editors_save_them(write, encoding):
    path = write('[node]\r\nname = "Möwe"\r\n', encoding)
    assert read_toml(path) == {"node": {"name": "Möwe"}}


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("rule = mean", "in quotes"),
        ("min_interval = 6h", "in quotes"),
        ("rule = “mean”", "straight quotes"),
        ("rate = 0,5", "decimal point"),
        ("secure = True", "small letters"),
        ("steps: 12", "name = value"),
        (r'hook = "C:\users\x"', "single quotes"),
        ("buffer = 6", "set twice"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_cure(write, line, cure):
    with pytest.raises(BadInput, match=f"input, line 2: .*{cure}"):
        read_toml(write(f"buffer = 5\n{line}\n"))


def test_missing_deep_and_huge_files(write, tmp_path):
    with pytest.raises(BadInput, match="cannot read"):
        read_toml(tmp_path / "absent.toml")
    with pytest.raises(BadInput, match=r"nested|not valid"):
        read_toml(write("a = " + "[" * 50_000))
    with pytest.raises(BadInput, match="limit"):
        read_toml(write("#" * 2_000_000))

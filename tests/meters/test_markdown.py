import pytest

from pyutils import dict2markdown

HEADER = "| key | value |\n| --- | --- |"


def test_rows_are_sorted():
    assert dict2markdown({}) == HEADER
    assert dict2markdown({"b": None, "a": 0.5}) == f"{HEADER}\n| a | 0.5 |\n| b | None |"


def test_mixed_keys():
    rows = dict2markdown({"a": 0, 10: 0, None: 0, 9: 0}).splitlines()[2:]
    assert [row.split()[1] for row in rows] == ["9", "10", "None", "a"]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("a|b", r"a\|b"),
        (r"a\|b", r"a\\\|b"),
        (r"C:\data", r"C:\data"),
        ("a\nb\r\nc\rd", "a<br>b<br>c<br>d"),
        ("<b>&amp;", "&lt;b&gt;&amp;amp;"),
        ("![a](b) [c][d] [1, 2]", r"![a\](b) [c\][d] [1, 2]"),
        ("http://a www.b c@d", "http&#58;//a www&#46;b c&#64;d"),
        ("*a* `b` _c_ top_1", r"\*a\* \`b\` \_c\_ top_1"),
        ("\x1b[2J", r"\x1b[2J"),
    ],
)
def test_cells_stay_text(text, cell):
    assert dict2markdown({text: text}) == f"{HEADER}\n| {cell} | {cell} |"


def test_a_table_of_settings_shows_no_credential():
    settings = {"hf_token": "SECRET", "pad_token": "PAD", "data": "s3://a/b?sig=SECRET"}
    rows = dict2markdown(settings).splitlines()[2:]
    assert rows == ["| data | s3&#58;//a/b |", "| hf_token | None |", "| pad_token | PAD |"]

from argparse import ArgumentTypeError

import pytest

from pyutils import bool_flag, check_is_dir, check_is_file, int_or_str


def test_bool_flag():
    assert all(bool_flag(s) is True for s in ("on", "TRUE", "1", " Yes\n", True))
    assert all(bool_flag(s) is False for s in ("Off", "false", "0", "NO ", False))


@pytest.mark.parametrize("s", ["", "maybe", "2", None])
def test_bool_flag_refuses_the_rest(s):
    with pytest.raises(ArgumentTypeError, match=repr(s)):
        bool_flag(s)


def test_int_or_str():
    assert list(map(int_or_str, ["-3", "007", "1.5", "auto", ""])) == [-3, 7, "1.5", "auto", ""]


def test_path_checks(tmp_path):
    file = tmp_path / "file"
    file.touch()
    for check, good, bad in [(check_is_file, file, tmp_path), (check_is_dir, tmp_path, file)]:
        assert (check(good), check(str(good)), check(None)) == (good, str(good), None)
        for path in (bad, tmp_path / "missing"):
            with pytest.raises(ArgumentTypeError, match=path.name):
                check(path)

import random
import re
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

from pyutils import get_expname, path_to_datetime


@pytest.fixture
def far_from_utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "XXX-11")
        time.tzset()
        yield
    time.tzset()


def test_a_given_name_is_kept():
    assert [get_expname(name, "task", "model") for name in ("run", "")] == ["run", ""]


def test_made_up_names_ignore_the_global_generator():
    state, digits = random.getstate(), set()
    for _ in range(100):
        random.setstate(state)
        name = get_expname(None, "masked_lm", "bert")
        digits.add(re.fullmatch(r"masked_lm_bert_(?:\d\d-){5}\d\d_(\d{6})", name)[1])
    assert len(digits) > 90
    assert random.getstate() == state


def test_a_made_up_name_reads_back_as_utc(far_from_utc):
    before = datetime.now(timezone.utc).replace(microsecond=0)
    stamp = path_to_datetime(get_expname(None, "masked_lm", "bert"))
    assert before <= stamp.replace(tzinfo=timezone.utc) <= datetime.now(timezone.utc)


@pytest.mark.parametrize(
    "path",
    [
        "2019-03-04-05-06-07",
        "19-03-04-05-06-07_123456",
        "2019-3-4-5:6:7_x",
        "19-03-04-05-06-07.tar.gz",
        "task_model_19-03-04-05-06-07_000001/",
        Path("20-01-01-00-00-00", "19-03-04-05:06:07"),
    ],
)
def test_stamps(path):
    assert path_to_datetime(path) == datetime(2019, 3, 4, 5, 6, 7)


@pytest.mark.parametrize(
    "path",
    ["", "a-b-c-d-e-f", "19-13-04-05-06-07", "0000-01-01-00-00-00", "19-03-04", "1-1-1-1-1-111"],
)
def test_other_names_sort_first(path):
    assert path_to_datetime(path) == datetime(1, 1, 1)

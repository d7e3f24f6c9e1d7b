"""What a logger hands on: ``as_dict``, sinks, the JSON log and the bar."""

import json
import math

import numpy as np
import pytest
import torch

from pyutils import AverageMeter, Checkpointer, JsonLog, MetricLogger, SmoothedValue
from support.ranks import run_ranks
from tests.faults import file_size_limit, names
from tests.meters.devices import Remote, remote

ODD_NAME = 'a"\n\x1b[2J\u2028\u202e{é}'

pytestmark = pytest.mark.filterwarnings("error::pyutils.PyutilsWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs" / "log.jsonl"


def records(path):
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines if line]


def steps(path):
    return [record["step"] for record in records(path)]


def test_as_dict_and_reset():
    logger = MetricLogger()
    logger.add_meter("lr", SmoothedValue(1, "{value:g}"))
    logger.add_meter("top1", AverageMeter())
    for value in (1.0, 3.0):
        logger.update(loss=remote(value), top1=value, lr=value, norm=None)
    assert logger.as_dict() == {"lr": 2, "top1": 2, "loss": 2}
    assert logger.as_dict("value") == {"lr": 3, "top1": 3, "loss": 3}
    assert {type(value) for value in logger.as_dict().values()} == {float}
    with pytest.raises(ValueError, match=r"statistic .*'mean'"):
        logger.as_dict("mean")
    with pytest.raises(TypeError, match=r"'top1' .* has no median"):
        logger.as_dict("median")

    logger.update(loss=remote(5.0))
    reads = Remote.reads
    logger.reset()
    assert Remote.reads == reads
    assert logger.as_dict() == {}
    logger.update(lr=0.5, loss=7.0)
    assert (str(logger.lr), logger.as_dict()) == ("0.5", {"lr": 0.5, "loss": 7})


def write_to_two_sinks():
    calls = []
    logger = MetricLogger(
        sinks=[lambda _, values: values.clear(), lambda *call: calls.append(call)]
    )
    logger.update(loss=1.0)
    logger.update(loss=3.0)
    logger.write(5)
    logger.write(6, "global_avg")
    return calls


def test_sinks_are_called_on_rank_0():
    assert run_ranks(write_to_two_sinks) == [[(5, {"loss": 3}), (6, {"loss": 2})], []]


@pytest.mark.parametrize("sinks", [print, ["log.jsonl"]])
def test_sinks_must_be_a_list_of_functions(sinks):
    with pytest.raises(TypeError, match="sinks must be"):
        MetricLogger(sinks=sinks)


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as board:
        logger = MetricLogger(sinks=[lambda i, row: [board.add_scalar(k, row[k], i) for k in row]])
        for step in range(3):
            logger.update(loss=step / 2)
            logger.write(step)
    saved = events.EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in saved] == [(0, 0), (1, 0.5), (2, 1)]


def test_lines_are_strict_json(path):
    log = JsonLog(path)
    log(np.int64(1), {ODD_NAME: math.nan, "b": -math.inf, "c": torch.tensor([1, math.inf])})
    assert records(path) == [{"step": 1, ODD_NAME: None, "b": None, "c": [1, None]}]
    with pytest.raises(ValueError, match="named 'step'"):
        log(2, {"step": 7})


def train(path, until):
    logger = MetricLogger(sinks=[JsonLog(path)])
    with Checkpointer(path.parent / "checkpoints", {"logger": logger}) as checkpointer:
        for step in range((checkpointer.restore() or 0) + 1, until + 1):
            logger.update(loss=1 / step)
            logger.write(step, "global_avg")
            if step % 3 == 0:
                checkpointer.save(step)


@pytest.mark.parametrize("stops", [[1], [2, 2], [3], [5, 4, 8]])
def test_a_resumed_log_equals_an_unbroken_one(tmp_path, path, stops):
    train(tmp_path / "whole.jsonl", 9)
    for stop in stops:
        train(path, stop)
        with path.open("a") as file:
            file.write('{"step": 9, "lo')
    train(path, 9)
    assert path.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_restoring_changes_no_file_and_no_line_is_ever_lost(path):
    log = JsonLog(path)
    log(1, {})
    state = log.state_dict()
    log(2, {"loss": 5})
    log(3, {"loss": 5})
    log.load_state_dict(state)
    assert (steps(path), names(path.parent)) == ([1, 2, 3], [path.name])
    log(2, {"loss": 4})
    assert (steps(path), steps(path.with_name("log.jsonl.abandoned"))) == ([1, 2], [2, 3])


def test_saving_before_writing_loses_no_line_and_nor_does_a_test_score(path):
    for until in (2, 4, 6):
        log = JsonLog(path)
        with Checkpointer(path.parent / "checkpoints", {"log": log}) as checkpointer:
            for step in range((checkpointer.restore() or 0) + 1, until + 1):
                checkpointer.save(step, metric=abs(step - 2))
                log(step, {"loss": 0.5})
    log(checkpointer.restore("best"), {"test": 0.5})
    assert steps(path) == [1, 2, 3, 4, 5, 6, 2]


def test_where_steps_recur_no_line_is_abandoned(path):
    for epochs in (2, 1):
        log = JsonLog(path)
        for step in [0, 1] * epochs:
            log(step, {})
    assert steps(path) == [0, 1] * 3


@pytest.mark.parametrize("old", [b'{"step": 1}', b'\xef\xbb\xbf{"step": 1}\r\n', b'\n{"step":1}\n'])
def test_a_log_that_an_editor_saved_goes_on(tmp_path, old):
    (tmp_path / "log").write_bytes(old)
    JsonLog(tmp_path / "log")(2, {})
    assert steps(tmp_path / "log") == [1, 2]


@pytest.mark.parametrize("old", [b"notes", b"{}\r{}\r", '{"step": 1}\n'.encode("utf-16")])
def test_other_files_are_left_alone(tmp_path, old):
    (tmp_path / "log").write_bytes(old)
    with pytest.raises(ValueError, match="is not a log"):
        JsonLog(tmp_path / "log")(2, {})
    assert (tmp_path / "log").read_bytes() == old


def test_a_full_disk_leaves_no_half_line(path):
    log = JsonLog(path)
    log(1, {})
    with file_size_limit(20), pytest.raises(OSError, match=r"log\.jsonl"):
        log(2, {"loss": 0.5})
    log(3, {})
    assert steps(path) == [1, 3]


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    JsonLog("~/log.jsonl")(1, {})
    assert steps(tmp_path / "log.jsonl") == [1]
    with pytest.raises(ValueError, match="only local paths"):
        JsonLog("s3://bucket/log.jsonl")


def test_names_stay_text_on_the_terminal():
    logger = MetricLogger()
    logger.update(**{ODD_NAME: 1})
    assert str(logger) == r'a"\n\x1b[2J\u2028\u202e{é}: 1.000000 (1.000000)'


@pytest.mark.parametrize("progress_bar", [False, True])
def test_a_header_stays_text(progress_bar, capsys):
    pytest.importorskip("tqdm")
    list(MetricLogger().log_every([1], 1, "a\x1b[2J", progress_bar=progress_bar))
    printed = "".join(capsys.readouterr())
    assert r"a\x1b[2J" in printed and "\x1b" not in printed


@pytest.mark.parametrize(("make", "count"), [(list, "7/7"), (iter, "7it")])
def test_the_bar_shows_the_meters_and_reads_them_rarely(make, count, capsys):
    pytest.importorskip("tqdm")
    logger, reads = MetricLogger(), []
    logger.add_meter("unused", SmoothedValue())
    for step in logger.log_every(make(range(7)), 5, "{Epoch}", progress_bar=True):
        reads.append(Remote.reads)
        logger.update(**{"lo\x1bss": remote(float(step))})
    assert [step for step in range(6) if reads[step + 1] > reads[step]] == [0, 5]
    printed = capsys.readouterr()
    last = printed.err.strip().rpartition("\r")[2]
    assert last.startswith("{Epoch}") and count in last and r"lo\x1bss: 3.000000" in last
    assert printed.out == "" and "unused" not in printed.err

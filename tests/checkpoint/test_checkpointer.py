"""What `Checkpointer` keeps, restores and refuses, in one process on a sound disk."""

import copy
import errno
import fractions
import gc
import math
import multiprocessing
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from pyutils import Checkpointer
from pyutils.checkpoint._store import Store
from support.memory import peak_heap_growth
from support.processes import run_python
from support.ranks import run_ranks
from tests.checkpoint.states import Box, Run, cpu_as_gpu, saved, steps
from tests.faults import file_size_limit, names

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*sparse.*invariant")


class TestKeeping:
    def test_nothing_to_restore(self, tmp_path):
        assert Run(tmp_path / "absent").restore() is None
        assert names(tmp_path) == []

    def test_keeps_the_newest_by_number_not_by_text(self, tmp_path):
        directory = tmp_path / "new" / "run"
        Run(str(directory)).save(8, 9, 10, 11)
        assert steps(directory) == [9, 10, 11] and len(names(directory)) == 3
        assert Run(directory).restore() == 11
        assert Run(directory).restore(9) == 9

    def test_keep_none_keeps_all(self, tmp_path):
        Run(tmp_path, keep=None).save(*range(5))
        assert steps(tmp_path) == [0, 1, 2, 3, 4]

    @pytest.mark.parametrize(("best", "expected"), [("min", 2), ("max", 1)])
    def test_the_best_is_kept_beside_the_newest_across_restarts(self, tmp_path, best, expected):
        metrics = [
            math.nan,
            np.float32(5),
            torch.zeros(1, requires_grad=True),
            0,
            5,
            None,
            math.nan,
        ]
        for step, metric in enumerate(metrics):
            Run(tmp_path, keep=2, best=best).save(step, metric=metric)
        assert steps(tmp_path) == [expected, 5, 6]
        assert Run(tmp_path, best=best).restore("best") == expected

    def test_infinite_metrics_are_ranked(self, tmp_path):
        run = Run(tmp_path).save(1, metric=math.inf)
        assert run.restore("best") == 1
        assert run.save(2, metric=-math.inf).save(3, metric=0).restore("best") == 2

    def test_asking_for_what_is_not_there_raises(self, tmp_path):
        run = Run(tmp_path).save(1, 2, metric=math.nan)
        with pytest.raises(FileNotFoundError, match=r"with a metric.*\[1, 2\]"):
            run.restore("best")
        with pytest.raises(FileNotFoundError, match=r"step 0.*\[1, 2\]"):
            run.restore(0)

    def test_a_step_saved_again_replaces_the_earlier_one_unless_that_is_the_best(self, tmp_path):
        box = Box("first")
        checkpointer = Checkpointer(tmp_path, {"box": box})
        for box.state, metric in [("first", 1.0), ("second", None), ("third", None)]:
            checkpointer.save(7, metric=metric)
        assert steps(tmp_path) == [7, 7]
        assert (checkpointer.restore("best"), box.state) == (7, "first")
        assert (checkpointer.restore(7), box.state) == (7, "third")

    def test_after_going_back_the_newest_is_the_last_one_saved(self, tmp_path):
        run = Run(tmp_path).save(10, 20, 30)
        run.restore(10)
        run.save(11, 12)
        assert steps(tmp_path) == [10, 20, 30, 11, 12]
        assert Run(tmp_path).restore() == 12
        run.save(25)
        assert steps(tmp_path) == [30, 11, 12, 25]

    def test_never_deletes_what_is_not_ours(self, tmp_path):
        directory, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
        Run(elsewhere).save(0)
        run = Run(directory, keep=1).save(1)
        (saved(directory)[0] / "notes.txt").write_text("mine")
        foreign = ["rank-0.pt", "save-000001-step-1.bak/rank-0.pt", "step-5/manifest.json"]
        for name in foreign:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text("mine")
        for name in ("save-000000-step-0", "save-000000-step-0.partial"):
            (directory / name).symlink_to(saved(elsewhere)[0])

        run.save(2, 3)
        assert steps(directory) == [0, 3]
        assert all((directory / name).read_text() == "mine" for name in foreign)
        assert names(directory / "save-000001-step-1.removed") == ["notes.txt"]
        assert Run(elsewhere).restore() == 0

    def test_a_relative_directory_stays_where_it_was(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        run = Run("run")
        monkeypatch.chdir(tmp_path.parent)
        run.save(1)
        assert steps(tmp_path / "run") == [1]


class TestRestoring:
    @pytest.mark.parametrize("background", [False, True])
    def test_any_state_comes_back(self, tmp_path, background):
        values = torch.arange(6.0).view(2, 3)
        tensors = [values, values.t(), values[1], torch.empty(0), values.to_sparse()]
        tensors += [values.bfloat16(), values.cfloat().conj(), torch.ones(1, device="meta")]
        plain = {1: (None, "a", [2.5]), ("k",): {3}, "path": Path("a"), "scalar": np.int8(1)}
        boxes = {"tensors": Box(tensors), "plain": Box(plain), "none": Box(), "": Box(np.ones(2))}
        with Checkpointer(tmp_path, boxes, background=background) as checkpointer:
            checkpointer.save(0)
        fresh = {name: Box("fresh") for name in boxes}
        assert Checkpointer(tmp_path, fresh).restore() == 0
        torch.testing.assert_close(fresh["tensors"].state, tensors, check_stride=True)
        assert fresh["plain"].state == plain and fresh["none"].state is None
        assert fresh[""].state.tolist() == [1, 1]

    def test_wrappers_make_no_difference(self, tmp_path):
        model, fresh = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
        Checkpointer(tmp_path, {"model": torch.compile(nn.DataParallel(model))}).save(1)
        contents = torch.load(saved(tmp_path)[0] / "rank-0.pt")
        assert list(contents["objects"]["model"]) == ["0.weight", "0.bias"]
        Checkpointer(tmp_path, {"model": nn.Sequential(torch.compile(fresh[0]))}).restore()
        assert torch.equal(fresh[0].weight, model[0].weight)

    def test_a_lazy_model(self, tmp_path):
        Run(tmp_path).save(4)
        model = nn.LazyLinear(1, bias=False)
        assert Checkpointer(tmp_path, {"model": model}).restore() == 4
        assert torch.equal(model.weight, torch.full((1, 1000), 4.0))

    def test_an_object_that_was_not_saved_is_an_error(self, tmp_path):
        Run(tmp_path).save(1)
        box = Box("fresh")
        with pytest.raises(ValueError, match=r"no state for \['other'\]"):
            Checkpointer(tmp_path, {"box": box, "other": Box()}).restore()
        assert box.state == "fresh"

    @pytest.mark.parametrize("changed", ["model", "optim"])
    def test_state_that_does_not_fit_changes_nothing(self, tmp_path, changed):
        def make(width, algorithm):
            model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width))
            return {"box": Box(width), "model": model, "optim": algorithm(model.parameters())}

        Checkpointer(tmp_path, make(2, torch.optim.Adam)).save(1)
        objects = make(3, torch.optim.Adam) if changed == "model" else make(2, torch.optim.SGD)
        objects["box"].state = "fresh"
        weights, random_state = copy.deepcopy(objects["model"].state_dict()), torch.get_rng_state()
        with pytest.raises(RuntimeError, match=f"Cannot restore '{changed}' from .*step-1"):
            Checkpointer(tmp_path, objects).restore()
        torch.testing.assert_close(objects["model"].state_dict(), weights, rtol=0, atol=0)
        assert objects["box"].state == "fresh"
        assert torch.equal(torch.get_rng_state(), random_state)

    def test_an_unsafe_class_warns_when_saved_and_is_refused_until_allowed(self, tmp_path):
        Checkpointer(tmp_path, {"box": Box(1)}).save(1)
        box = Box(fractions.Fraction(1, 2))
        checkpointer = Checkpointer(tmp_path, {"box": box})
        with pytest.warns(UserWarning, match=r"fractions\.Fraction"):
            checkpointer.save(2)
        with pytest.raises(Exception, match=r"step-2.*fractions\.Fraction"):
            checkpointer.restore()
        with torch.serialization.safe_globals([fractions.Fraction]):
            assert checkpointer.restore() == 2


class TestBackground:
    @pytest.fixture
    def gate(self, monkeypatch):
        """Holds a save back before it touches the disk."""
        gate, begin = threading.Event(), Store.begin

        def wait_then_begin(*args):
            assert gate.wait(30)
            return begin(*args)

        monkeypatch.setattr(Store, "begin", wait_then_begin)
        return gate

    def test_returns_after_the_copy_and_saves_that_moment(self, tmp_path, gate):
        run = Run(tmp_path, background=True)
        with run.checkpointer:
            run.save(1)
            assert names(tmp_path) == []
            nn.init.zeros_(run.model.weight)
            run.box.state["step"] = 0
            gate.set()
        assert Run(tmp_path).restore() == 1

    def test_saves_stay_in_order_and_restore_waits(self, tmp_path):
        assert Run(tmp_path, background=True).save(*range(6)).restore() == 5
        assert steps(tmp_path) == [3, 4, 5]

    def test_tied_weights_are_copied_once(self, tmp_path):
        layer = nn.Linear(100, 100)
        with Checkpointer(tmp_path, {"m": nn.Sequential(layer, layer)}, background=True) as saver:
            saver.save(1)
        state = torch.load(saved(tmp_path)[0] / "rank-0.pt")["objects"]["m"]
        assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()

    @pytest.mark.parametrize("call", ["wait", "__exit__", "restore", "save"])
    def test_the_error_reaches_the_next_call_once(self, tmp_path, call):
        run = Run(tmp_path, background=True).save(1)
        run.checkpointer.wait()
        with file_size_limit(100):
            run.save(2)
            with pytest.raises(OSError) as caught:
                getattr(run.checkpointer, call)(*[3] * (call == "save"))
        assert caught.value.errno == errno.EFBIG
        assert run.restore() == 1
        assert run.save(4).restore() == 4

    def test_due_raises_the_error_too(self, tmp_path):
        (tmp_path / "file").touch()
        run = Run(tmp_path / "file", background=True).save(1)
        with pytest.raises(FileExistsError):
            for _ in range(3000):
                run.checkpointer.due()
                time.sleep(0.01)

    @pytest.mark.slow
    def test_a_script_that_ends_finishes_its_save_and_exits_with_a_failure(self, tmp_path):
        (tmp_path / "file").touch()
        script = (
            "import atexit, sys, time\n"
            "atexit.register(print, 'Exit handlers ran')\n"
            "from tests.checkpoint.states import Run\n"
            "from pyutils.checkpoint._store import Store\n"
            "begin = Store.begin\n"
            "Store.begin = lambda *args: time.sleep(0.3) or begin(*args)\n"
            "runs = [Run(d, size=10**6, background=True).save(1) for d in sys.argv[1:]]\n"
        )
        result = run_python("-c", script, tmp_path / "run", tmp_path / "file")
        assert result.returncode == 120 and result.stdout == "Exit handlers ran\n"
        assert result.stderr.count("A background save failed") == 1
        assert "FileExistsError" in result.stderr
        assert Run(tmp_path / "run", size=10**6).restore() == 1

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    @pytest.mark.parametrize(("name", "status"), [("run", 0), ("file", 1)])
    def test_so_does_a_child_process(self, tmp_path, name, status):
        (tmp_path / "file").touch()
        run = Run(tmp_path / name, background=True)
        child = multiprocessing.get_context("fork").Process(target=run.save, args=(1,))
        child.start()
        child.join(60)
        assert child.exitcode == status and steps(tmp_path / "run") == [1] * (not status)

    def test_copies_from_gpus_are_packed_into_few_pinned_blocks(self, tmp_path):
        sizes = []

        def allocate(size):
            sizes.append(size)
            return torch.empty(size, dtype=torch.uint8)

        # Pinned one by one, each of the first 48 would take almost twice its size.
        tensors = [torch.rand(2100) for _ in range(48)]
        tensors += [tensors[0], torch.rand(5, 3).bfloat16().t(), torch.tensor(True), torch.ones(0)]
        expected, box = copy.deepcopy(tensors), Box(tensors)
        with cpu_as_gpu(allocate), Checkpointer(tmp_path, {"box": box}, background=True) as saver:
            saver.save(1)
            tensors[0].zero_()
        assert sizes == [1 << 19] and saver.restore() == 1
        torch.testing.assert_close(box.state, expected, rtol=0, atol=0, check_stride=True)
        assert box.state[0].data_ptr() == box.state[48].data_ptr()
        assert (saved(tmp_path)[0] / "rank-0.pt").stat().st_size < 450_000

    def test_a_pinned_block_is_free_again_before_the_next_save_asks(self, tmp_path):
        blocks = []

        def allocate(size):
            assert all(block.expired() for block in blocks)
            block = torch.empty(size, dtype=torch.uint8)
            blocks.append(StorageWeakRef(block.untyped_storage()))
            return block

        with cpu_as_gpu(allocate):
            assert Run(tmp_path, background=True).save(1, 2, 3).restore() == 3
        assert len(blocks) == 3


def heap_growth_of_saving(directory, background):
    run = Run(directory, size=32 << 20, background=background)
    gc.collect()
    with peak_heap_growth() as peak, run.checkpointer:
        run.save(1, 2)
    return peak() / run.model.weight.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads the heap's size from /proc")
@pytest.mark.parametrize("copies", [0, 1])
def test_only_a_background_save_copies_the_state_and_only_once(tmp_path, copies):
    [growth] = run_ranks(heap_growth_of_saving, tmp_path, copies, world_size=1, start_group=False)
    assert growth == pytest.approx(copies, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"directory": None}, TypeError, "directory.*None"),
        ({"objects": nn.ReLU()}, TypeError, "objects.*ReLU"),
        ({"objects": {1: Box()}}, TypeError, "strings, got 1"),
        ({"objects": {"epoch": 3}}, TypeError, r"objects\['epoch'\].*int"),
        ({"objects": {"a": torch.utils.data.DataLoader([])}}, TypeError, "StatefulDataLoader"),
        ({"keep": 0}, ValueError, "keep.*0"),
        ({"keep": 1.5}, TypeError, "keep.*1.5"),
        ({"best": "lowest"}, ValueError, "best.*'lowest'"),
    ],
)
def test_bad_options(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        Checkpointer(**{"directory": tmp_path, "objects": {}} | arguments)


@pytest.mark.parametrize(
    ("call", "arguments", "error", "message"),
    [
        ("save", [-1], ValueError, "step.*-1"),
        ("save", [1.0], TypeError, "step.*1.0"),
        ("save", [1, "0.5"], TypeError, "metric.*'0.5'"),
        ("save", [1, torch.ones(2)], TypeError, "metric.*tensor"),
        ("restore", ["last"], ValueError, "step.*'last'"),
        ("restore", [1.0], TypeError, "step.*1.0"),
    ],
)
def test_bad_calls(tmp_path, call, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(Checkpointer(tmp_path, {}), call)(*arguments)
    assert names(tmp_path) == []


@pytest.mark.parametrize("background", [False, True])
def test_onto_the_device(tmp_path, device, background):
    def make():
        model = torch.nn.Linear(4, 4, device=device)
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    def step(objects):
        objects["model"](torch.rand(4, device=device)).square().sum().backward()
        objects["optim"].step()
        objects["optim"].zero_grad()
        return objects["model"].state_dict()

    first, second = make(), make()
    step(first)
    with Checkpointer(tmp_path, first, background=background) as checkpointer:
        checkpointer.save(1)
        expected = step(first)
    Checkpointer(tmp_path, second).restore()
    torch.testing.assert_close(step(second), expected, rtol=0, atol=0)

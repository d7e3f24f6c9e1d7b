import copy
import gc
import io
import os
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import tensor
from torch.utils.data import DataLoader

from pyutils import PadCollator, collate_fn
from pyutils.ops import native
from tests.collate.reference import assert_same

COLLATOR = PadCollator({"ids": -1}, padding_side="left", lengths={"ids": "n"}, masks={"ids": "m"})


@pytest.fixture(params=["native", "python"])
def worker_backend(request, monkeypatch):
    monkeypatch.setattr(native, "backend", request.param)
    monkeypatch.setenv("PYUTILS_BACKEND", request.param)


def make_sample(n):
    return {
        "ids": list(range(n)),
        "frames": torch.randn(n, 3),
        "reversed": np.arange(n)[::-1],
        "mixed": tensor([300]) if n % 2 else tensor([1], dtype=torch.uint8),
        "nested": {"weight": n / 2, "label": n, "name": str(n), "scalar": tensor(n)},
        "nothing": torch.empty(0, dtype=torch.int16),
    }


def tensors_in(batch):
    for value in batch.values():
        if isinstance(value, dict):
            yield from tensors_in(value)
        elif isinstance(value, torch.Tensor) and value.numel():
            yield value


def is_in_shared_memory(tensor):
    return getattr(tensor.untyped_storage(), "slice_of", tensor).is_shared()


def collate_both_ways(samples):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batches = [collate_fn(samples), COLLATOR(samples)]
    return batches, [is_in_shared_memory(t) for batch in batches for t in tensors_in(batch)]


def load(samples, collate, batch_size=2, **options):
    return list(DataLoader(samples, batch_size, num_workers=1, collate_fn=collate, **options))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_writes_the_same_batch_into_shared_memory(worker_backend, start_method):
    samples = [make_sample(n) for n in (3, 0, 1, 4)]
    results = load(samples, collate_both_ways, multiprocessing_context=start_method)
    for (batches, shared), start in zip(results, (0, 2), strict=True):
        expected, shared_here = collate_both_ways(samples[start : start + 2])
        assert_same(batches, expected)
        assert all(shared) and not any(shared_here)
        for batch in batches:
            assert all(t.untyped_storage().nbytes() == t.nbytes for t in tensors_in(batch))
            assert all(t.data_ptr() % 64 == 0 for t in tensors_in(batch))
            file = io.BytesIO()
            torch.save(batch, file)
            assert_same(torch.load(io.BytesIO(file.getvalue())), batch)


def test_sharing_by_file_name(worker_backend):
    samples = [make_sample(n) for n in (3, 1)]

    def share_by_name(worker):
        torch.multiprocessing.set_sharing_strategy("file_system")

    batches = load(samples, COLLATOR, multiprocessing_context="fork", worker_init_fn=share_by_name)
    assert_same(batches, [COLLATOR(samples)])


def count_shared_descriptors():
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return sum(os.path.realpath(link).startswith("/dev/shm/torch") for link in links)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("collate", [collate_fn, PadCollator()], ids=["collate_fn", "PadCollator"])
def test_one_descriptor_for_each_batch(worker_backend, collate):
    dtypes = [torch.int64, torch.float32]
    samples = [{k: torch.ones(n, dtype=dtypes[k % 2]) for k in range(4)} for n in range(9, 15)]
    gc.collect()
    before = count_shared_descriptors()
    batches = load(samples, collate, multiprocessing_context="fork")
    assert count_shared_descriptors() - before == len(batches) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("collate", [collate_fn, PadCollator()], ids=["collate_fn", "PadCollator"])
def test_a_small_field_that_is_saved_or_kept_holds_no_other(worker_backend, collate):
    samples = [{"ids": torch.arange(2000), "label": n} for n in range(8)]
    gc.collect()
    before = count_shared_descriptors()
    labels = load(samples, collate, 8, multiprocessing_context="fork")[0]["label"]
    torch.save(labels, file := io.BytesIO())
    assert labels.tolist() == list(range(8)) and len(file.getvalue()) < 3000
    assert count_shared_descriptors() == before


def test_a_batch_that_is_changed_in_the_worker_arrives_changed(worker_backend):
    def collate(samples):
        batch = collate_fn(samples)
        batch["a"].add_(1)
        return batch["a"], batch["a"][1:], copy.deepcopy(batch["b"]), batch["b"].share_memory_()

    samples = [{"a": tensor([n]), "b": tensor([-n])} for n in (1, 2)]
    (batch,) = load(samples, collate, multiprocessing_context="fork")
    assert [t.flatten().tolist() for t in batch] == [[2, 3], [3], [-1, -2], [-1, -2]]


class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        item = collate_fn([{"frames": torch.ones(n)} for n in (1, index)], cat_tensors=True)
        item["was_shared"] = is_in_shared_memory(item["frames"])
        return item


def test_concatenation_inside_getitem_uses_ordinary_memory(worker_backend):
    expected = {"frames": tensor([[1.0, 0.0], [1.0, 1.0]]), "was_shared": tensor([False, False])}
    assert_same(load(Clips(), collate_fn, multiprocessing_context="fork"), [expected])


def test_a_gradient_in_a_worker_is_an_error_and_not_a_hang(worker_backend):
    samples = [{"x": torch.ones(2, requires_grad=True)}] * 2

    def report_error(batch):
        with pytest.raises(ValueError) as caught:
            collate_fn(batch)
        return str(caught.value)

    (message,) = load(samples, report_error, multiprocessing_context="fork", timeout=60)
    assert message.startswith("field 'x' requires a gradient")


def test_workers_do_not_warn_of_a_missing_library(monkeypatch):
    for name, value in [("backend", "auto"), ("cpu_problem", "no compiler")]:
        monkeypatch.setattr(native, name, value)
    monkeypatch.setattr(native, "_verdicts", {})
    monkeypatch.setattr(native, "_reported", set())
    samples = [make_sample(n) for n in (3, 1)]
    ((batches, _),) = load(samples, collate_both_ways, multiprocessing_context="fork")
    with pytest.warns(RuntimeWarning, match="no compiler"):
        assert_same(batches[1], COLLATOR(samples))

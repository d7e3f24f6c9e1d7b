"""PadCollator's options by field, on batches as real datasets give them."""

import collections
import pickle
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.utils.data import DataLoader

from pyutils import PackCollator, PadCollator, collate_fn
from tests.collate.reference import DTYPES, assert_same, padded, random_tensor
from tests.collate.strategies import columns

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENIZER = types.SimpleNamespace(pad_token_id=0)


def test_text_with_images(without_conversion):
    images = [torch.randn(3, 6, 6) for _ in range(2)]
    batch = [{"ids": ids, "image": i} for ids, i in zip(([1, 2, 3], [4]), images, strict=True)]
    collator = PadCollator(
        multiple_of={"ids": 4}, max_length={"ids": 2}, padding_side={"ids": "left"}
    )
    expected = {"ids": tensor([[0, 0, 1, 2], [0, 0, 0, 4]]), "image": torch.stack(images)}
    assert_same(collator(batch), expected)
    assert_same(pickle.loads(pickle.dumps(collator))(batch), expected)


@pytest.mark.parametrize(
    ("option", "value", "shape", "result"),
    [
        ("multiple_of", 8, (3, 6, 6), (2, 8, 6, 6)),
        ("max_length", 128, (3000, 80), (2, 128, 80)),
        ("max_length", 128, (16000,), (2, 128)),
    ],
)
def test_one_value_that_would_reshape_features_is_refused(backend, option, value, shape, result):
    batch = [{"ids": [1] * n, "x": torch.ones(shape)} for n in (3, 170)]
    collator = PadCollator(**{option: value})
    with pytest.raises(ValueError, match=f"{option}={value} would change field 'x' .* by key"):
        collator(batch)
    assert PadCollator(**{option: {"ids": value}})(batch)["x"].shape == (2, *shape)
    assert PadCollator(**{option: {"x": value}})(batch)["x"].shape == result
    assert collator([(s["x"], 1) for s in batch])[0].shape == result
    assert collator([{"ids": [1], "x": torch.ones(8, 2)}])["x"].shape == (1, 8, 2)
    aligned = collator([{"ids": s["ids"], "x": torch.ones(len(s["ids"]), 4)} for s in batch])
    assert aligned["x"].shape == (*aligned["ids"].shape, 4)


@pytest.mark.parametrize("make", [tensor, np.array])
def test_mixed_dtypes_are_promoted_by_the_kernels(without_conversion, make):
    rows = [make(np.array(row, dtype)) for row, dtype in [([200], "u1"), ([-1, 2], "i1")]]
    assert_same(collate_fn(rows), tensor([[200, 0], [-1, 2]], dtype=torch.int16))


@pytest.mark.parametrize(
    "collate", [collate_fn, PadCollator(), PackCollator(), PadCollator.for_tokenizer(TOKENIZER)]
)
def test_no_stop_iteration_leaves_a_collator(backend, collate):
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return next(iter(()))

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader([Lazy(input_ids=[1])] * 2, collate_fn=collate))


def test_a_pickle_holds_the_public_class_and_its_arguments():
    for collator in (
        PadCollator(masks={"a": "m"}),
        PadCollator.for_tokenizer(TOKENIZER),
        PackCollator(),
    ):
        assert b"pyutils.collate._" not in pickle.dumps(collator)


def test_speech_features_with_transcripts(without_conversion):
    features = [np.random.rand(80, n).astype("f4") for n in (30, 12)]
    batch = [{"mel": x, "text": t} for x, t in zip(features, ([5], [6, 7]), strict=True)]
    out = PadCollator(
        {"text": -100},
        dim={"mel": -1},
        max_length={"mel": 20},
        multiple_of={"mel": 8},
        dtype={"mel": torch.bfloat16, "mask": torch.int32, "frames": torch.int32},
        lengths={"mel": "frames"},
        masks={"mel": "mask"},
    )(batch)
    rows = [tensor(x).T.bfloat16() for x in features]
    expected = {
        "mel": padded(rows, 0, False, 8, 20).transpose(1, 2),
        "text": tensor([[5, -100], [6, 7]]),
        "frames": tensor([20, 12], dtype=torch.int32),
        "mask": (torch.arange(24) < tensor([[20], [12]])).int(),
    }
    assert_same(out, expected)


def test_preference_pairs(without_conversion):
    batch = [
        {"prompt": [1, 2, 3], "chosen": {"ids": [4, 5, 6]}, "rejected": {"ids": [7]}},
        {"prompt": [8], "chosen": {"ids": [9]}, "rejected": {"ids": [3, 2, 1]}},
    ]
    out = PadCollator(
        max_length=2,
        padding_side={"prompt": "left"},
        truncation_side={"prompt": "left"},
        masks={"prompt": "mask"},
    )(batch)
    assert out["prompt"].tolist() == [[2, 3], [0, 8]]
    assert out["mask"].tolist() == [[True, True], [False, True]]
    assert out["chosen"]["ids"].tolist() == [[4, 5], [9, 0]]
    assert out["rejected"]["ids"].tolist() == [[7, 0], [3, 2]]


@pytest.mark.parametrize("workers", [0, 1])
def test_detection_targets(without_conversion, workers):
    boxes = [torch.rand(n, 4) for n in (2, 0, 1)]
    samples = [
        (torch.ones(3, 4, 4 + len(b)), {"boxes": b, "labels": [7] * len(b), "meta": {len(b): None}})
        for b in boxes
    ]
    collator = PadCollator(
        concatenate=[(1, "boxes"), (1, "labels")],
        passthrough=[(1, "meta")],
        lengths={(1, "boxes"): "counts"},
    )
    ((images, targets),) = DataLoader(samples, 3, collate_fn=collator, num_workers=workers)
    assert images.shape == (3, 3, 4, 6)
    expected = {
        "boxes": torch.cat(boxes),
        "labels": tensor([7, 7, 7]),
        "meta": [{2: None}, {0: None}, {1: None}],
        "counts": tensor([2, 0, 1]),
    }
    assert_same(targets, expected)


def test_uint16_token_files(without_conversion, tmp_path):
    np.array([65535, 1, 2, 3, 4], np.uint16).tofile(tmp_path / "tokens.bin")
    tokens = np.memmap(tmp_path / "tokens.bin", np.uint16, "r")
    batch = [{"ids": row[:-1], "labels": row[1:]} for row in (tokens[:3], tokens[3:])]
    out = PadCollator({"labels": -100}, dtype=torch.int64)(batch)
    assert_same(out, {"ids": tensor([[65535, 1], [3, 0]]), "labels": tensor([[1, 2], [4, -100]])})


def test_timestamps_keep_their_precision(without_conversion):
    times = [1700000001.5, 1700000031.5]
    out = PadCollator(dtype=torch.float64)([(time, [time]) for time in times])
    assert out[0].diff().item() == out[1].flatten().diff().item() == 30


@settings(max_examples=80)
@given(data=st.data(), left=st.booleans(), cut_left=st.booleans(), as_lists=st.booleans())
def test_any_dimension_side_and_dtype(device, backend, data, left, cut_left, as_lists):
    rows = data.draw(columns(device, ragged=True))
    dim = data.draw(st.integers(-rows[0].ndim, rows[0].ndim - 1))
    limit, multiple = data.draw(st.integers(1, 30)), data.draw(st.integers(1, 5))
    wider = [torch.complex128] if rows[0].is_complex() else [torch.int16, torch.int64, torch.half]
    dtype = data.draw(st.sampled_from(wider))
    samples = rows
    if as_lists and device == "cpu" and all(row.numel() for row in rows):
        samples = [row.tolist() for row in rows]
    out = PadCollator(
        1,
        dim=dim,
        max_length=limit,
        multiple_of=multiple,
        padding_side="left" if left else "right",
        truncation_side="left" if cut_left else "right",
        dtype=dtype,
        lengths={0: "n"},
        masks={0: "mask"},
    )([(sample,) for sample in samples])
    turned = [row.to(dtype).movedim(dim, 0) for row in rows]
    turned = [row[-limit:] if cut_left else row[:limit] for row in turned]
    expected = padded(turned, 1, left, multiple).movedim(1, dim % rows[0].ndim + 1)
    ones = [torch.ones(len(row), dtype=torch.bool, device=device) for row in turned]
    mask = padded(ones, False, left, multiple)
    assert_same(out, (expected, mask.sum(1).cpu(), mask))


def test_each_row_of_a_nested_list_takes_the_side_and_the_cut(without_conversion):
    collator = PadCollator(dim=1, padding_side="left", truncation_side="left", max_length=2)
    assert collator([[[1, 2, 3], [4]], [[5]]]).tolist() == [[[2, 3], [0, 4]], [[0, 5], [0, 0]]]


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast_equals_torchs(backend, source):
    values = random_tensor((1100,), torch.bool).to(source)
    for dtype in DTYPES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of dropping an imaginary part
            expected = values.to(dtype)[None]
        assert_same(PadCollator(dtype=dtype)([values]), expected)


@pytest.mark.parametrize("make", [lambda x: x, lambda x: [x], lambda x: np.array([x])])
@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        (torch.int32, 2**31 - 1, 2**31),
        (torch.uint8, 255, -1),
        (torch.bool, 1, 2),
        (torch.int64, -(2.0**63), 2.0**63),
        (torch.int64, 3.0, 0.5),
        (torch.int8, 1.0, float("nan")),
        (torch.float16, float("inf"), 1e5),
        (torch.float32, 0.5, 1e300),
        (torch.float32, 1 + 0j, 1j),
    ],
)
def test_a_value_that_the_dtype_cannot_hold(backend, make, dtype, good, bad):
    collator = PadCollator(dtype={"x": dtype})
    assert collator([{"x": make(good)}])["x"].item() == good
    with pytest.raises(ValueError, match=f"field 'x' of sample 1 has the value .* {dtype} cannot"):
        collator([{"x": make(good)}, {"x": make(bad)}])


def test_gradients_pass_through_the_options(device, backend):
    collator = PadCollator(dim=1, max_length=2, truncation_side="left", dtype=torch.float64)
    rows = [torch.ones(1, n, device=device, requires_grad=True) for n in (3, 1)]
    collator(rows).sum().backward()
    assert [row.grad.tolist() for row in rows] == [[[0, 1, 1]], [[1]]]


def test_without_strict_fields_may_be_absent_and_masks_brought(without_conversion):
    options = {"padding_side": {"ids": "left"}, "max_length": {"ids": 3, "labels": 9}}
    collator = PadCollator(9, masks={"ids": "mask"}, strict=False, **options)
    rows = [[1, 2, 3, 4], [5]]
    assert collator([{"ids": row} for row in rows])["mask"].tolist() == [[1, 1, 1], [0, 0, 1]]
    out = collator([{"ids": rows[0], "mask": [1, 0, 1, 1]}, {"ids": rows[1], "mask": [1]}])
    assert_same(
        out, {"ids": tensor([[1, 2, 3], [9, 9, 5]]), "mask": tensor([[1, 0, 1], [0, 0, 1]])}
    )
    with pytest.raises(ValueError, match="max_length names field 'labels'"):
        PadCollator(strict={"ids": False}, **options)([{"ids": [1]}])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": {"a": 0.5}}, TypeError, "dim for field 'a' must be an integer"),
        ({"truncation_side": "end"}, ValueError, "truncation_side .* 'end'"),
        ({"dtype": np.int64}, TypeError, "dtype must be a torch.dtype"),
        ({"concatenate": True}, TypeError, "concatenate takes the keys of fields"),
        ({"concatenate": "a", "dim": {"a": 1}}, ValueError, "dim cannot apply to the concat"),
        ({"concatenate": "a", "masks": {"a": "m"}}, ValueError, "masks cannot apply"),
        ({"passthrough": "a", "max_length": {"a": 1}}, ValueError, "max_length and passthrough"),
        ({"dim": 1}, ValueError, "dim=1 is out of range for field 'a'"),
        ({"passthrough": {"z": True}}, ValueError, "passthrough names field 'z'"),
        ({"max_length": {"b": 1}, "strict": False}, ValueError, "field 'b', which holds other"),
    ],
)
def test_bad_options(backend, options, error, message):
    with pytest.raises(error, match=message):
        PadCollator(**options)([{"a": [1], "b": {"c": 1}}])


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("innermost", [[0] * 1000, []], ids=["numbers", "empty"])
def test_lists_that_repeat_one_another_are_refused_at_once(backend, kind, innermost):
    batch = [kind([kind([kind([innermost] * 1000)] * 1000)] * 1000)] * 1000
    for collate in (PadCollator(), lambda batch: collate_fn(batch[:1], ignore_lists=False)):
        with pytest.raises(ValueError, match="limit of 268,435,456 values"):
            collate(batch[:2] if kind is tuple else batch)


def test_masks_for_many_fields_take_a_linear_number_of_comparisons(backend):
    class Key(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Key.comparisons += 1
            return str.__eq__(self, other)

    names = {f"x{i}": Key(f"mask{i}") for i in range(500)}
    assert len(PadCollator(masks=names)([{key: [1] for key in names}])) == 1000
    assert Key.comparisons < 5000

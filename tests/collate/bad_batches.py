"""Generates batches, most of them faulty, and runs them on both backends.

test_safety.py does so in the test process, and test_sanitizer.py on an instrumented walker.
"""

import collections
import contextlib
import copy
import functools
import random
import warnings

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pyutils import PackCollator, PadCollator, collate_fn, pad_sequence
from pyutils.collate._layout import Join, Layout
from pyutils.ops import native
from tests.collate.reference import DTYPES, assert_same, random_tensor

COLLATORS = [
    collate_fn,
    functools.partial(collate_fn, ignore_lists=False, cat_tensors=True),
    functools.partial(collate_fn, pad_before_stack=False),
    functools.partial(pad_sequence, padding_value=1, padding_side="left"),
    PadCollator(),
    PadCollator(1, padding_side="left", multiple_of=4, max_length=3),
    PadCollator(lengths={"a": "n"}, masks={"a": "mask"}, padding_side="left"),
]


def draw_collators(rng):
    """Collators with drawn options, each one value or by key."""
    keys = [(), "a", "b", 0, 1, ("a", "a"), (0, "a")]
    choices = {
        "padding_value": [0, 1, -100],
        "padding_side": ["left", "right"],
        "multiple_of": [1, 3, 8],
        "max_length": [1, 2, 7],
        "dim": [0, -1, -1, 1],
        "truncation_side": ["left", "right"],
        "dtype": [*DTYPES, *[torch.int64, torch.float64] * 4],
    }
    options = {}
    for option in rng.sample(list(choices), rng.randint(1, 5)):
        by_key = {key: rng.choice(choices[option]) for key in rng.sample(keys, 3)}
        options[option] = rng.choice([by_key, rng.choice(choices[option])])
    shaping = {name: options.get(name) for name in ("max_length", "dtype")}
    keys = rng.sample(keys, 4)
    key, other = rng.sample(["a", "b"], 2)
    measures = {"lengths": {key: "n"}, "masks": {key: rng.choice([other, "mask"])}}
    return [
        lambda batch: PadCollator(**options, strict=False)(batch),
        lambda batch: PadCollator(**options, **measures, strict=False)(batch),
        lambda batch: PadCollator(
            **shaping, concatenate=keys[1:], passthrough=keys[:1], strict=False
        )(batch),
        PackCollator(key=key, labels=rng.choice([other, "y"]), multiple_of=rng.choice([1, 8])),
    ]


def with_storage_of(size, offset=0):
    view = torch.arange(8.0)[offset:]
    view.untyped_storage().resize_(size)
    return view


def cycle(kind):
    container = [0] if kind is list else {}
    container[0] = container
    return container


ODDITIES = [
    *(lambda value=value: value for value in (2**63, -(2**63) - 1, 10**400, 2**62, 0.5, True, 1j)),
    *(lambda value=value: copy.copy(value) for value in (None, "text", b"", (), [], [[]], {}, {1})),
    object,
    lambda: cycle(list),
    lambda: cycle(dict),
    lambda: with_storage_of(0),
    lambda: with_storage_of(0, offset=3),
    lambda: with_storage_of(31),
    lambda: torch.tensor([]),
    lambda: torch.tensor(3),
    lambda: torch.ones((1,) * 7),
    lambda: torch.ones(2).to_sparse(),
    lambda: torch.ones(2, dtype=torch.complex64).conj(),
    lambda: np.ones((1,) * 7),
    lambda: np.array(["a"]),
    lambda: np.ones(2, ">i4"),
    lambda: np.ones(2, np.clongdouble),
    lambda: np.float32(2),
    lambda: np.datetime64(1, "s"),
    lambda: collections.deque([1]),
]


def draw_leaf_maker(rng):
    step = [rng.randrange(4) for _ in range(rng.choice([0, 0, 1, 2]))]
    ragged, strided = rng.random() < 0.3, rng.random() < 0.5
    kind = rng.choice(["tensor", "array", "list", "list", "number"])
    dtype = rng.choice(DTYPES if kind == "tensor" else [torch.bool, torch.int64, torch.float32])

    def make():
        shape = [rng.randrange(20), *(rng.randrange(4) if ragged else size for size in step)]
        values = random_tensor(() if kind == "number" else shape, dtype)
        if kind == "tensor":
            return values.transpose(0, -1).contiguous().transpose(0, -1) if strided else values
        if kind == "array":
            return np.flip(values.numpy()) if strided else values.numpy()
        return values.tolist()

    return make


def draw_sample_maker(rng, depth=0):
    kind = rng.choice(["leaf", "leaf", "dict", "tuple"]) if depth < 2 else "leaf"
    if kind == "leaf":
        return draw_leaf_maker(rng)
    makers = [draw_sample_maker(rng, depth + 1) for _ in range(rng.randint(1, 2))]
    if kind == "tuple":
        return lambda: tuple(make() for make in makers)
    return lambda: {key: make() for key, make in zip("ab", makers, strict=False)}


def spoil(value, rng):
    """``value`` with an oddity in place of one of its parts."""
    if not isinstance(value, (dict, list, tuple)) or not value or rng.random() < 0.2:
        return rng.choice(ODDITIES)()
    if isinstance(value, dict):
        key = rng.choice([*value, *value, "extra"])
        return {**value, key: spoil(value.get(key), rng)}
    index = rng.randrange(len(value))
    return type(value)([*value[:index], spoil(value[index], rng), *value[index + 1 :]])


def draw_batch(rng):
    make = draw_sample_maker(rng)
    batch = [make() for _ in range(rng.randint(1, 4))]
    if rng.random() < 0.6:
        index = rng.randrange(len(batch))
        batch[index] = spoil(batch[index], rng)
    return batch


@contextlib.contextmanager
def using(backend):
    previous, native.backend = native.backend, backend
    try:
        yield
    finally:
        native.backend = previous


def outcome(collate, batch, backend):
    with using(backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* also changes dimension")
        try:
            return None, collate(batch)
        except (TypeError, ValueError) as error:
            return repr(error), None


def compare_backends(count):
    """Both must give the same batch or the same error. Returns how often each happened."""
    tally = collections.Counter()
    for seed in range(count):
        rng = random.Random(seed)
        batch = draw_batch(rng)
        for index, collate in enumerate(COLLATORS + draw_collators(rng)):
            ours, plain = (outcome(collate, batch, backend) for backend in ("native", "python"))
            try:
                assert_same(ours, plain)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, collator {index}") from error
            tally["refused" if ours[0] else "collated"] += 1
    return tally


def change_list(items, rng):
    choice = rng.randrange(4)
    if choice == 0 or not items:
        items[:] = [] if items else [2**70] * 50
    elif choice == 1:
        items.extend(items * 50)
    elif choice == 2 and type(items[-1]) is list and items[-1] is not items:
        change_list(items[-1], rng)
    else:
        items[rng.randrange(len(items))] = rng.choice([None, 0.5, 2**70, [1] * 50, items])


def change(sample, rng):
    """Free, move or reshape whatever holds the sample's values."""
    if isinstance(sample, list):
        change_list(sample, rng)
    elif isinstance(sample, np.ndarray) and sample.flags.owndata:
        sample.resize(rng.choice([0, 1000]), refcheck=False)
    elif isinstance(sample, torch.Tensor) and rng.random() < 0.5:
        sample.data = torch.zeros(rng.choice([(0,), (1,) * 7, (1000,)]), dtype=torch.uint8)
    elif isinstance(sample, torch.Tensor):
        sample.untyped_storage().resize_(rng.choice([0, 1]))


class Meddler(TorchFunctionMode):
    """Runs ``action`` in the middle of the walker, at one of the calls that it makes to torch."""

    def __init__(self, action, calls_before):
        super().__init__()
        self.action, self.calls_before = action, calls_before

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls_before -= 1
        if self.calls_before == -1:
            self.action()
        return function(*args, **kwargs or {})


def change_batches_while_they_are_read(count):
    """Returns how often the walker noticed. When it does not, it must have stayed in bounds."""
    noticed = 0
    for seed in range(count):
        rng = random.Random(seed)
        make = draw_leaf_maker(rng)
        batch = [copy.deepcopy(make()) for _ in range(rng.randint(1, 3))]

        def meddle(batch=batch, rng=rng):
            change(rng.choice(batch), rng)
            batch.clear()

        layout = Layout(Join.PAD_ALL, pad_left=rng.random() < 0.5, max_length=rng.choice([3, 99]))
        if rng.random() < 0.4:
            layout = layout._replace(
                dim=-1, cut_left=rng.random() < 0.5, dtype=rng.choice([None, torch.float64])
            )
        elif rng.random() < 0.3:
            layout = Layout(Join.PACK, multiple_of=8)
        try:
            with Meddler(meddle, rng.choice([0, 0, 1, 2, 4])):
                native._C.try_join(batch, layout, collections.defaultdict(bytes))
        except RuntimeError as error:
            assert "changed while it was collated" in str(error)
            noticed += 1
    return noticed


def collate_objects_that_empty_their_batch():
    batch = []

    def empty():
        for container in [*batch, batch]:
            container.clear()

    class Key(str):
        def __hash__(self):
            empty()
            return 0

    class Number(int):
        def __int__(self):
            empty()
            return 1

        __index__ = __int__

    key, results = Key("a"), []
    for make in (lambda: {key: [1, 2], "b": [3]}, lambda: [Number(1), 2, 3] * 9):
        batch[:] = [make() for _ in range(20)]
        results.append(PadCollator()(batch))
    return results

import copy
import gc
import math
import pickle
import re
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from pyutils import EMA, PostHocEMA
from support.memory import extra_peak_bytes
from tests.ema.models import (
    constant,
    convnet,
    fill,
    level,
    saved_and_loaded,
    second_device,
)
from tests.versions import needs_torchscript


def trajectory(steps, device, **options):
    """The average after each update, where the weights are 0 at first and n at update n."""
    model = constant(0, device, torch.float64)
    ema = EMA(model, **options)
    levels = []
    for n in range(1, steps + 1):
        fill(model, n)
        ema.update()
        levels.append(level(ema.shadow["weight"]))
    assert ema.num_updates == steps
    return levels


def test_default_warmup(device, backend):
    model = constant(0, device)
    ema = EMA(model)
    fill(model, 1)
    for expected in (0.8181818, 0.9545455, 0.9860140):
        ema.update()
        assert level(ema.shadow["weight"]) == pytest.approx(expected, abs=2e-7)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"warmup": False}, [0.5, 1.25, 2.125, 3.0625]),
        ({"warmup": lambda n: (n - 1) / 4}, [1, 1.75, 2.375, 3.1875]),
        ({"warmup": False, "start_step": 2}, [1, 2, 2.5, 3.25]),
        ({"start_step": 3}, [1, 2, 3, 3 + 9 / 11]),
        ({"warmup": False, "every": 2}, [0, 1.5, 1.5, 3.375]),
        ({"every": 2, "start_step": 1}, [1, 1, 3 - 2 / 16, 3 - 2 / 16]),
    ],
)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_schedule(device, backend, options, expected, as_tensor):
    decay = torch.tensor(0.5, device=device) if as_tensor else 0.5
    assert trajectory(4, device, decay=decay, **options) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("resume", ["load_state_dict", "__dict__"])
def test_half_precision_weights_still_move_the_average(device, backend, dtype, resume):
    model = constant(1, device, dtype)
    ema = EMA(model, warmup=False)
    fill(model, 2)
    for step in range(1000):
        if step == 500:
            state, ema = saved_and_loaded(ema.state_dict()), EMA(model, 0.5, warmup=False)
            ema.load_state_dict(state) if resume == "load_state_dict" else vars(ema).update(state)
        ema.update()
    assert level(ema.shadow["weight"]) == pytest.approx(1.09517, abs=1e-5)


def test_shadow_replaced_by_another_dtype_device_order_and_prefix(device, backend):
    model = fill(convnet(device), 1)
    ema = EMA(model, warmup=False)
    names = list(ema.shadow)
    shadow = {f"module.{n}": torch.zeros(ema.shadow[n].shape).bfloat16() for n in reversed(names)}
    vars(ema).update({"decay": 0.999, "shadow": shadow, "num_updates": 7})
    ema.update()
    assert sorted(ema.shadow) == sorted(names) and ema.num_updates == 8
    for average in ema.shadow.values():
        assert (average.dtype, average.device.type) == (torch.float32, device)
        assert level(average) == pytest.approx(0.001)


def test_a_shadow_that_does_not_fit_is_named(backend):
    model = convnet()
    ema = EMA(model)
    whole = dict(ema.shadow)
    ema.shadow = {**whole, "0.bias": torch.zeros(9)}
    with pytest.raises(ValueError, match=r"'0\.bias'.*\(9,\)"):
        ema.update()
    ema.shadow = {**whole, "stray": torch.zeros(1)}
    with pytest.raises(RuntimeError, match="'stray'"):
        ema.update()
    ema.shadow = {name: value for name, value in whole.items() if name != "2.bias"}
    with pytest.raises(RuntimeError, match=r"'2\.bias'"):
        ema.update()
    assert ema.num_updates == 0


def test_tied_weights_count_once(device, backend):
    model = nn.Sequential(constant(0, device), constant(0, device))
    model[1].weight = model[0].weight
    ema = EMA(model, 0.9, warmup=False)
    fill(model, 1)
    ema.update()
    assert list(ema.shadow) == ["0.weight"]
    assert level(ema.shadow["0.weight"]) == pytest.approx(0.1)

    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    fill(model[1], 2)
    ema.update()
    assert [level(average) for average in ema.shadow.values()] == pytest.approx([0.19, 0.29])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_with_its_model(duplicate):
    model = constant(0)
    twin, ema = duplicate((model, EMA(model, 0.5, warmup=False)))
    fill(model, 1), fill(twin, 8)
    ema.update()
    with ema:
        assert (level(model.weight), level(twin.weight)) == (1, 4)
    assert (level(model.weight), level(twin.weight)) == (1, 8)


def test_copied_alone_it_follows_the_same_model():
    original = EMA(model := constant(0), 0.5, warmup=False)
    ema = copy.deepcopy(original)
    fill(model, 8)
    ema.update()
    with ema:
        assert level(model.weight) == 4
    assert (level(model.weight), level(original.shadow["weight"])) == (8, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@needs_torchscript
def test_a_scripted_model():
    model = torch.jit.script(nn.Sequential(constant(0)))
    ema = EMA(model, 0.5, warmup=False)
    fill(model, 2)
    ema.update()
    assert level(ema.shadow["0.weight"]) == 1


def test_restore_finds_a_layer_that_was_wrapped_meanwhile():
    ema = EMA(model := nn.Sequential(constant(0)))
    fill(model, 2)
    with ema:
        model[0] = checkpoint_wrapper(model[0])
    assert level(model[0].weight) == 2


def test_resuming_before_the_model_has_values():
    decay = torch.tensor(0.9)
    ema = EMA(model := constant(0, "meta"), decay, warmup=False)
    ema.load_state_dict(EMA(constant(7), 0.5).state_dict())
    model.load_state_dict(constant(1).state_dict(), assign=True)
    ema.update()
    assert level(ema.shadow["weight"]) == 4 and ema.decay is decay


def reload_by_assignment(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def replace_a_layer(model):
    model[0] = copy.deepcopy(model[0])


def replace_a_layer_and_keep_it(model):
    model.retired, model[0] = [model[0]], copy.deepcopy(model[0])


def replace_data(model):
    model[0].weight.data = model[0].weight.data.clone()


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.double,
        nn.Module.half,
        nn.Module.cpu,
        lambda model: model.to(memory_format=torch.channels_last),
        reload_by_assignment,
        replace_a_layer,
        replace_a_layer_and_keep_it,
        replace_data,
    ],
)
def test_follows_a_changed_model(device, backend, change):
    model = convnet(device)
    ema = EMA(model, 0.75, warmup=False)
    ema.update()
    before = {name: average.double().cpu() for name, average in ema.shadow.items()}
    change(model)
    for parameter in model.parameters():
        parameter.data.normal_()
    ema.update()
    for name, weight in model.named_parameters():
        expected = before[name].to(weight.device).lerp(weight.detach().double(), 0.25)
        assert_close(ema.shadow[name], expected.to(torch.promote_types(weight.dtype, torch.float)))
        assert ema.shadow[name].stride() == weight.stride()


def test_a_model_built_on_the_meta_device(backend):
    model = constant(0, "meta")
    ema = EMA(model, 0.5, warmup=False)
    fill(model.to_empty(device="cpu"), 3)
    ema.update()
    assert level(ema.shadow["weight"]) == 3


def test_frozen_weights_join_when_they_thaw(backend):
    def build():
        return nn.Sequential(constant(0), constant(0).requires_grad_(False))

    model = build()
    ema = EMA(model, 0.5, warmup=False)
    ema.update()
    assert list(ema.shadow) == ["0.weight"]
    model.requires_grad_(True)
    ema.update()
    fill(model, 1)
    ema.update()
    assert level(ema.shadow["1.weight"]) == 0.5

    resumed = EMA(fresh := build())
    resumed.load_state_dict(ema.state_dict())
    with resumed:
        assert level(fresh[1].weight) == 0.5

    model.append(constant(7))
    ema.update()
    assert level(ema.shadow["2.weight"]) == 7


@pytest.mark.parametrize(("mode", "expected"), [("copy", 4.0), ("average", 1.0)])
def test_buffers(device, backend, mode, expected):
    model = convnet(device)
    model.register_buffer("positions", torch.arange(1000, device=device))
    model.register_buffer("mask", torch.tensor([0, -math.inf], device=device))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    ema = EMA(fill(model, 0), 0.75, warmup=False, buffers=mode)
    fill(model, 4)
    model[1].running_mean = torch.full_like(model[1].running_mean, 4)
    model[1].num_batches_tracked += 9
    ema.update()
    assert ema.shadow.keys() == model.state_dict().keys()
    assert level(ema.shadow["1.running_mean"]) == expected
    assert level(ema.shadow["2.bias"]) == 1
    assert level(ema.shadow["1.num_batches_tracked"]) == 9
    ema.decay = 0.9999
    ema.update()
    assert torch.equal(ema.shadow["positions"], model.positions)
    assert torch.equal(ema.shadow["mask"], model.mask)
    model.load_state_dict(ema.shadow)


def test_include_dtype_and_device(backend):
    model, other = fill(convnet(), 0), second_device()
    options = {"dtype": torch.bfloat16, "device": other, "include": lambda n: n.endswith("bias")}
    ema = EMA(model, 0.5, warmup=False, **options)
    fill(model, 1)
    ema.update()
    assert list(ema.shadow) == ["0.bias", "1.bias", "2.bias"]
    assert {(a.dtype, a.device) for a in ema.shadow.values()} == {(torch.bfloat16, other)}
    with ema:
        assert (level(model[0].bias), level(model[0].weight)) == (0.5, 1)
        assert {weight.device for weight in ema.backup.values()} == {other}
    assert level(model[0].bias) == 1


def test_an_average_too_coarse_to_move_is_refused():
    with pytest.raises(ValueError, match=r"bfloat16 average from moving"):
        EMA(constant(0), dtype=torch.bfloat16)
    ema = EMA(model := constant(0), 0.9, warmup=False, dtype=torch.float16)
    ema.decay = 0.9999
    with pytest.raises(ValueError, match=r"float16 average from moving"):
        ema.update()
    EMA(model, 0.999, every=10, dtype=torch.bfloat16).update()


@pytest.mark.parametrize(
    ("add", "name"),
    [
        (lambda model, p: model["list"].append(p), "list.1"),
        (lambda model, p: model["empty"].append(p), "empty.0"),
        (lambda model, p: setattr(model["layer"], "bias", p), "layer.bias"),
        (lambda model, p: setattr(model["layer"], "lora", nn.ParameterList([p])), "layer.lora.0"),
        (lambda model, p: model["frozen"].register_parameter("scale", p), "frozen.scale"),
        (lambda model, p: model["empty"].register_buffer("mean", p.data), "empty.mean"),
    ],
)
def test_a_tensor_added_anywhere_is_averaged_from_then_on(add, name):
    lists = {"list": nn.ParameterList([torch.zeros(2)]), "empty": nn.ParameterList()}
    model = nn.ModuleDict(
        {"layer": constant(0), "frozen": constant(0).requires_grad_(False), **lists}
    )
    ema = EMA(model, 0.5, warmup=False, buffers="average")
    ema.update(), ema.update()
    add(model, added := nn.Parameter(torch.zeros(2)))
    ema.update()
    added.data.fill_(8)
    ema.update()
    assert level(ema.model_state_dict()[name]) == 4


def ramp(n):
    return n / 50


@pytest.mark.parametrize(
    "options", [{"warmup": False}, {"start_step": 5}, {"every": 3}, {"warmup": ramp}]
)
def test_the_schedule_carries_on_from_a_state(options):
    unbroken = EMA(model := constant(0), **options)
    for step in range(12):
        if step == 4:
            resumed = EMA(model, warmup=ramp) if options.get("warmup") else EMA(model)
            resumed.load_state_dict(saved_and_loaded(unbroken.state_dict()))
        fill(model, step)
        for ema in [unbroken, resumed] if step >= 4 else [unbroken]:
            ema.update()
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("warmup", [True, False, lambda n: n / 60])
def test_a_state_from_another_warmup_function_is_refused(warmup):
    state = EMA(constant(3), warmup=ramp).state_dict()
    ema = EMA(model := constant(0), warmup=warmup)
    for load in (ema.load_state_dict, ema.load_average):
        with pytest.raises(ValueError, match="another warmup function"):
            load(state)
    assert level(ema.shadow["weight"]) == level(model.weight)
    ema.load_average(state["shadow"])
    assert level(ema.shadow["weight"]) == 3


@pytest.mark.parametrize(
    ("options", "updates", "is_steady"),
    [
        ({}, 0, False),
        ({}, 9, True),
        ({"decay": torch.tensor(0.5)}, 9, False),
        ({"decay": torch.tensor(0.5), "warmup": False}, 0, True),
        ({"warmup": False, "start_step": 1}, 0, False),
        ({"warmup": False, "every": 2}, 1, False),
    ],
)
def test_a_cuda_graph_takes_only_a_steady_decay(monkeypatch, options, updates, is_steady):
    ema = EMA(model := constant(0), **{"decay": 0.5} | options)
    ema.num_updates = updates
    fill(model, 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with nullcontext() if is_steady else pytest.raises(RuntimeError, match="CUDA graph"):
        ema.update()
    assert level(ema.shadow["weight"]) == is_steady


def test_a_pickle_names_only_the_public_class(tmp_path):
    model = constant(0)
    (posthoc := PostHocEMA(model, tmp_path / "run")).update()
    posthoc.snapshot()
    pickled = pickle.dumps((model, EMA(model), posthoc), protocol=0)
    assert set(re.findall(rb"c(pyutils\S*)\n", pickled)) == {b"pyutils.ema"}


def test_complex_parameters(device, backend):
    model = constant(0, device, torch.complex64)
    ema = EMA(model, 0.5, warmup=False)
    fill(model, 2 + 4j)
    ema.update()
    with ema:
        assert (model.weight == 1 + 2j).all()


def test_apply_and_restore(device, backend):
    model = constant(1, device)
    ema = EMA(model)
    fill(model, 2)
    pending = model(torch.ones(2, device=device, requires_grad=True)).sum()
    with pytest.raises(RuntimeError, match="not applied"):
        ema.restore()
    with pytest.raises(ZeroDivisionError), ema as entered:
        assert entered is ema and level(model.weight) == 1
        for misuse in (ema.apply, ema.update):
            with pytest.raises(RuntimeError, match="applied"):
                misuse()
        raise ZeroDivisionError
    assert (level(model.weight), ema.backup, ema.num_updates) == (2, None, 0)
    pending.backward()


def test_apply_inside_autocast_and_inference_mode(backend):
    model = constant(1)
    ema = EMA(model, 0.5, warmup=False)
    fill(model, 2)
    with torch.autocast("cpu"):
        assert level(model(torch.ones(2))) == 4
        with ema:
            assert level(model(torch.ones(2))) == 2
        assert level(model(torch.ones(2))) == 4
    model.double()
    with torch.inference_mode(), ema:
        assert level(model.weight) == 1
    ema.update()
    assert level(ema.shadow["weight"]) == 1.5


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, checkpoint_wrapper])
def test_state_crosses_wrappers(wrap):
    inner, plain = constant(3), constant(0)
    wrapped = EMA(wrap(inner), 0.7)
    gc.collect()
    wrapped.update()
    assert list(wrapped.shadow) == [name for name, _ in wrap(inner).named_parameters()]
    ema = EMA(plain)
    ema.load_state_dict(saved_and_loaded(wrapped.state_dict()))
    assert (level(ema.shadow["weight"]), ema.decay, ema.num_updates) == (3, 0.7, 1)
    wrapped.copy_to(plain)
    assert level(plain.weight) == 3
    ema.copy_to(wrap(fill(inner, 0)))
    assert level(inner.weight) == 3


def test_a_refused_state_changes_nothing():
    ema = EMA(model := fill(convnet(), 1))
    state = EMA(other := fill(convnet(), 2), 0.5).state_dict()
    partial = {**state, "shadow": {"0.bias": other[0].bias, "extra": torch.zeros(1)}}
    for bad, strict, message in [
        (partial, True, r"'0\.weight'.*'extra'"),
        ({**state, "shadow": {"extra": torch.zeros(1)}}, False, "'extra'"),
        ({**state, "shadow": {**state["shadow"], "2.bias": torch.zeros(7)}}, True, r"'2\.bias'"),
        ({**state, "decay": 2}, True, "decay"),
        (model.state_dict(), True, "'shadow'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ema.load_state_dict(bad, strict)
    assert ema.decay == 0.9999 and {level(a) for a in ema.shadow.values()} == {1}
    assert ema.load_state_dict(partial, strict=False).unexpected_keys == ["extra"]
    assert (level(ema.shadow["0.bias"]), level(ema.shadow["2.bias"])) == (2, 1)
    with pytest.raises(ValueError, match=r"no '0\.weight'"):
        ema.copy_to(constant(0))


@pytest.mark.parametrize("fused", [False, True])
def test_attach_with_a_step_that_the_scaler_skips(device, backend, fused):
    model = constant(1, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=fused)
    scaler = torch.amp.GradScaler(device)
    ema = EMA(model, 0.5, warmup=False)
    handle = ema.attach(optimizer)

    def step(gradient):
        optimizer.zero_grad()
        scaler.scale(model.weight.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        return level(ema.shadow["weight"])

    assert [step(math.inf), step(1)] == [1, 0.5]
    handle.remove()
    assert step(1) == 0.5


def test_the_model_is_held_weakly():
    model = convnet()
    model[0].root = [model]
    ema = EMA(model)
    ema.update()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
    with pytest.raises(RuntimeError, match="freed"):
        ema.update()


def test_an_update_allocates_no_tensor(device, native_backend):
    ema = EMA(model := convnet(device).bfloat16(), buffers="copy")
    assert extra_peak_bytes(ema.update, device) == 0
    assert extra_peak_bytes(model[0].weight.clone, device) > 0


def test_update_inside_a_compiled_step(device, compiling_backend):
    model, graphs = convnet(device), []
    ema, reference = (EMA(model, buffers="copy") for _ in range(2))
    update = torch.compile(ema.update, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for n in range(12):
        fill(model, n)
        update()
        reference.update()
        assert_close(ema.shadow, reference.shadow)
    # The second is for a count that changes.
    assert ema.num_updates == 12 and len(graphs) <= 2
    model[0] = fill(copy.deepcopy(model[0]), 50)
    update(), reference.update()
    assert_close(ema.shadow, reference.shadow)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("model", [torch.zeros(1)]),
        ("decay", 1.1),
        ("warmup", 100),
        ("start_step", -1),
        ("every", 0),
        ("every", 1.5),
        ("buffers", True),
        ("include", "weight"),
        ("dtype", torch.int64),
        ("device", "nowhere"),
    ],
)
def test_bad_options_are_named(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        EMA(**{"model": constant(0), option: value})


def test_lazy_and_removed_layers_are_named():
    with pytest.raises(ValueError, match="'weight' is not initialised"):
        EMA(nn.LazyLinear(2))
    ema = EMA(model := convnet())
    model[2] = nn.Identity()
    with pytest.raises(RuntimeError, match=r"'2\.bias'"):
        ema.update()

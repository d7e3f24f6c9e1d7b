"""The kinds of object that `Checkpointer` takes, and restoring all of them or none."""

import argparse
import copy

import pytest
import torch
from torch import nn

import pyutils
from pyutils import Checkpointer
from support.memory import extra_peak_bytes
from tests.checkpoint.states import Box, saved

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:'set_vital'")


def stepped(parameters, algorithm=torch.optim.Adam, **options):
    optimizer = algorithm(parameters, **options)
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer


def ones(*shapes):
    return [nn.Parameter(torch.ones(shape)) for shape in shapes]


def round_trip(directory, old, new):
    Checkpointer(directory, {"object": old}).save(1)
    Checkpointer(directory, {"object": new}).restore()
    return new


def stateful_loader(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(range(6), **options)


class TestPlainValues:
    @pytest.mark.parametrize("background", [False, True])
    def test_a_dict_is_restored_in_place_and_none_is_skipped(self, tmp_path, background):
        scale, data = nn.Parameter(torch.tensor(2.0)), torch.tensor([1.0, 2.0])
        progress = {"epoch": 3, "losses": [0.5], "scale": scale, "row": data[0]}
        objects = {"progress": progress, "scaler": None}
        with Checkpointer(tmp_path, objects, background=background) as checkpointer:
            checkpointer.save(1)
            progress.update(epoch=4, later=True, row=data[1])
            progress["losses"].append(0.25)
            scale.data.zero_()
            checkpointer.restore()
        assert progress == {"epoch": 3, "losses": [0.5], "scale": 2, "row": 1}
        assert progress["scale"] is scale and data.tolist() == [1, 2]

    def test_credentials_stay_out_of_the_file_and_in_the_live_dict(self, tmp_path):
        def settings(secret, rate):
            args = argparse.Namespace(hf_token=secret, pad_token=f"<{rate}>", lr=rate)
            return {"args": args, "wandb_api_key": secret, "data": [f"https://a/b?sig={secret}"]}

        restored = round_trip(tmp_path, settings("old-value", 1), settings("new-value", 2))
        assert restored == settings("new-value", 1)
        assert b"old-value" not in (saved(tmp_path)[0] / "rank-0.pt").read_bytes()

    def test_a_dict_of_stateful_objects_is_refused(self, tmp_path):
        with pytest.raises(TypeError, match=r"objects\['all'\]\['heads'\]\[0\] is a Linear"):
            Checkpointer(tmp_path, {"all": {"heads": [nn.Linear(1, 1)]}})

    def test_an_object_that_was_none_has_no_state(self, tmp_path):
        with pytest.raises(ValueError, match="no state"):
            round_trip(tmp_path, None, Box())


@pytest.mark.parametrize("background", [False, True])
def test_saving_and_restoring_while_an_average_is_applied(tmp_path, background):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1)
    ema = pyutils.EMA(model)
    nn.init.constant_(model.weight, 5)
    checkpointer = Checkpointer(tmp_path, {"model": model, "ema": ema}, background=background)
    with ema:
        checkpointer.save(1)
        assert model.weight == 1
    nn.init.constant_(model.weight, 9)
    ema.update()
    with ema:
        checkpointer.restore()
        assert model.weight == 1
    assert (model.weight, ema.shadow["weight"]) == (5, 1)


class LowRank(torch.optim.Adam):
    """Keeps moments of another shape than their parameters, as GaLore does."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param] = {"step": torch.tensor(1.0), "exp_avg": torch.ones(2, 1)}


class Subclass(torch.optim.AdamW):
    def step(self):
        super().step()


class TestOptimizers:
    @pytest.mark.parametrize(
        "algorithm", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adafactor, LowRank]
    )
    def test_parameters_in_another_order(self, tmp_path, algorithm):
        old = stepped(ones((4,), (4, 4)), algorithm)
        assert len(round_trip(tmp_path, old, algorithm(ones((4,), (4, 4)))).state) == 2
        swapped = algorithm(ones((4, 4), (4,)))
        with pytest.raises(RuntimeError, match=r"parameter 0 has shape \(4, 4\).*\(4,\)"):
            round_trip(tmp_path, old, swapped)
        assert not swapped.state

    @pytest.mark.parametrize("algorithm", [torch.optim.AdamW, Subclass])
    def test_no_step_is_taken_until_moments_of_another_size_are_resized(self, tmp_path, algorithm):
        old, new = (stepped(ones((rows, 2)), algorithm, fused=True) for rows in (8, 50_000))
        round_trip(tmp_path, old, new)
        with pytest.raises(RuntimeError, match=r"\(50000, 2\).*\(8, 2\).*interpolate_optimizer"):
            new.step()
        pyutils.interpolate_optimizer(new)
        new.step()
        with pytest.raises(RuntimeError, match="shape"):
            round_trip(tmp_path, stepped(ones((4, 2))), stepped(ones((4, 3))))

    def test_moments_take_the_memory_layout_of_their_parameter(self, tmp_path):
        values = torch.arange(6.0).view(2, 3)
        params = [nn.Parameter(x) for x in (values.clone(), values.t().contiguous().t())]
        old, new = (torch.optim.AdamW([param], fused=True) for param in params)
        params[0].grad = values
        old.step()
        round_trip(tmp_path, old, new)
        moment = new.state[params[1]]["exp_avg"]
        assert moment.stride() == (1, 2) and torch.equal(moment, old.state[params[0]]["exp_avg"])

    def test_named_parameters_get_their_own_state_whatever_the_order_and_wrappers(self, tmp_path):
        def named(*names):
            return stepped(zip(names, ones(2, 2), strict=True))

        old = named("module.a", "module.b")
        old.state[old.param_groups[0]["params"][1]]["exp_avg"].fill_(7)
        new = round_trip(tmp_path, old, named("b", "_orig_mod.a"))
        assert new.param_groups[0]["param_names"] == ["b", "_orig_mod.a"]
        assert new.state[new.param_groups[0]["params"][0]]["exp_avg"].tolist() == [7, 7]
        with pytest.raises(RuntimeError, match="'a' is in the place of 'c'"):
            round_trip(tmp_path, named("a", "b"), named("c", "b"))

    def test_the_models_names_give_each_parameter_its_own_state(self, tmp_path):
        def make(*groups):
            model = nn.ParameterDict(dict(zip("qkv", ones(2, 2, 2), strict=True)))
            optim = torch.optim.Adam([{"params": [model[x] for x in names]} for names in groups])
            return model, optim, Checkpointer(tmp_path, {"model": model, "optim": optim})

        model, optim, checkpointer = make("qk", "v")
        for value, name in enumerate("qkv"):
            model[name].grad = torch.full([2], 10.0 * value)
        optim.step()
        model["k"].grad += 1
        checkpointer.save(1)
        model, optim, checkpointer = make("kq", "v")
        checkpointer.restore()
        assert [optim.state[model[name]]["exp_avg"][0].item() for name in "qkv"] == [0, 1, 2]
        assert model["k"].grad.tolist() == [11, 11] and model["q"].grad is None
        with pytest.raises(RuntimeError, match=r"group 0 was saved with .*'k'"):
            make("qv", "k")[2].restore()

    def test_groups_that_do_not_fit_are_refused_with_the_way_out(self, tmp_path):
        new = stepped([{"params": ones(2)}, {"params": ones(2)}], lr=0.5)
        with pytest.raises(RuntimeError, match=r"number of parameter groups.*pass None"):
            round_trip(tmp_path, stepped(ones(2, 2)), new)
        assert new.param_groups[0]["lr"] == 0.5

    @pytest.mark.parametrize("saved_rate", [0.25, torch.tensor(0.25)])
    def test_a_tensor_rate_gets_the_value(self, tmp_path, device, saved_rate):
        rate = torch.tensor(0.5, device=device)
        new = torch.optim.Adam([torch.ones(2, device=device)], lr=rate)
        round_trip(tmp_path, stepped(ones(2), lr=saved_rate), new)
        assert new.param_groups[0]["lr"] is rate and rate == 0.25

    def test_groups_that_share_a_tensor_rate_get_their_own_values(self, tmp_path):
        old = stepped([{"params": ones(2), "lr": rate} for rate in (0.25, 0.125)])
        new = torch.optim.Adam([{"params": ones(2)} for _ in range(2)], lr=torch.tensor(0.5))
        round_trip(tmp_path, old, new)
        assert [group["lr"] for group in new.param_groups] == [0.25, 0.125]

    def test_restoring_makes_no_second_copy_of_the_moments(self, tmp_path):
        optimizer = stepped(ones(500_000))
        optimizer.zero_grad()
        checkpointer = Checkpointer(tmp_path, {"optim": optimizer})
        checkpointer.save(1)
        assert extra_peak_bytes(checkpointer.restore) < 1.1 * 2 * 4 * 500_000


class Interrupts(Box):
    error = None

    def load_state_dict(self, state):
        self.state = state
        if error := self.error:
            self.error = None
            raise error


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ValueError])
@pytest.mark.parametrize("place", ["object", "random state"])
def test_a_restore_that_is_stopped_changes_nothing(tmp_path, monkeypatch, place, error):
    model, rate, progress = nn.Linear(2, 2), torch.tensor(0.5), {"epoch": 0}
    optim, loader, last = stepped(model.parameters(), lr=rate), stateful_loader(), Interrupts(0)
    objects = {"loader": loader, "model": model, "optim": optim, "progress": progress, "last": last}
    checkpointer = Checkpointer(tmp_path, objects)
    batches = iter(loader)
    next(batches)
    checkpointer.save(1)
    next(batches)
    optim.step()
    rate.fill_(0.25)
    progress["epoch"] = last.state = 1
    torch.rand(1)

    def everything():
        tensors = model.state_dict(), optim.state_dict()["state"], rate, torch.get_rng_state()
        return copy.deepcopy([tensors, progress, last.state, loader.state_dict()["_num_yielded"]])

    def set_once_then_fail(state, set_state=torch.set_rng_state):
        set_state(state)
        monkeypatch.undo()
        raise error

    before = everything()
    if place == "object":
        last.error = error
    else:
        monkeypatch.setattr(torch, "set_rng_state", set_once_then_fail)
    with pytest.raises((error, RuntimeError)):
        checkpointer.restore()
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert optim.param_groups[0]["lr"] is rate and len(list(loader)) == 6


@pytest.mark.parametrize("place", ["state_dict", "__deepcopy__"])
def test_with_no_memory_for_the_undo_nothing_is_loaded(tmp_path, place):
    def exhausted(*_):
        raise MemoryError

    first, last = Box("saved"), Interrupts(0)
    checkpointer = Checkpointer(tmp_path, {"first": first, "last": last})
    checkpointer.save(1)
    first.state = live = type("Large", (), {"__deepcopy__": exhausted})()
    if place == "state_dict":
        first.state_dict = exhausted
    last.error = ValueError
    with pytest.raises(MemoryError):
        checkpointer.restore()
    assert first.state is live


def test_an_object_that_has_no_state_yet_is_put_back_too(tmp_path):
    first, last = Box("saved"), Interrupts(0)
    checkpointer = Checkpointer(tmp_path, {"first": first, "last": last})
    checkpointer.save(1)
    del first.state
    last.error = ValueError
    with pytest.raises(RuntimeError, match="'last'"):
        checkpointer.restore()
    assert not hasattr(first, "state")


class TestInexactLoaders:
    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_persistent_workers_warn(self, tmp_path):
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        with pytest.warns(UserWarning, match="persistent workers"):
            round_trip(tmp_path, stateful_loader(**options), stateful_loader(**options))

    def test_accelerates_loader_with_no_state_is_refused(self, tmp_path):
        shard = pytest.importorskip("accelerate.data_loader").DataLoaderShard
        with pytest.raises(TypeError, match="StatefulDataLoader"):
            Checkpointer(tmp_path, {"loader": shard(range(6))})


def adapted(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300)).requires_grad_(False)
    return nn.ModuleDict({"base": base, "adapter": nn.Linear(300, 1)})


class TestLeavingOutFrozenParameters:
    @pytest.mark.parametrize("background", [False, True])
    def test_the_checkpoint_is_the_size_of_the_adapter(self, tmp_path, background):
        model, fresh = adapted(), adapted()
        with Checkpointer(tmp_path, {"m": model}, frozen=False, background=background) as saver:
            nn.init.ones_(model.adapter.weight)
            model.base(torch.randn(4, 300))
            saver.save(1)
        assert (saved(tmp_path)[0] / "rank-0.pt").stat().st_size < 30_000
        fresh.base[0] = torch.compile(fresh.base[0])
        Checkpointer(tmp_path, {"m": fresh}).restore()
        torch.testing.assert_close([*fresh.state_dict().values()], [*model.state_dict().values()])
        exported = pyutils.export_weights(tmp_path, name="m")
        assert "adapter.weight" in exported and "base.0.weight" not in exported

    @pytest.mark.parametrize("other", [lambda: adapted(1), lambda: adapted().double()])
    def test_another_base_is_refused(self, tmp_path, other):
        model, fresh = adapted(), other()
        nn.init.ones_(model.adapter.weight)
        Checkpointer(tmp_path, {"m": model}, frozen=False).save(1)
        with pytest.raises(RuntimeError, match=r"frozen parameters 'base\.0\."):
            Checkpointer(tmp_path, {"m": fresh}, frozen=False).restore()
        assert not fresh.adapter.weight.eq(1).any()

    def test_what_has_changed_is_saved_after_all_and_stays_so(self, tmp_path):
        model = adapted()
        checkpointer = Checkpointer(tmp_path, {"m": model}, frozen=False, keep=1)
        model.base[0].bias.data.fill_(3)  # As a teacher is updated.
        nn.init.ones_(model.adapter.weight).requires_grad_(False)
        checkpointer.save(1)
        for step in (2, 3):
            fresh = adapted()
            checkpointer = Checkpointer(tmp_path, {"m": fresh}, frozen=False, keep=1)
            checkpointer.restore()
            torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
            checkpointer.save(step)

    @pytest.mark.parametrize("wrapped", [False, True])
    def test_a_trained_layer_stays_in_some_file_whatever_its_name_becomes(self, tmp_path, wrapped):
        model = adapted()
        nn.init.constant_(model.adapter.weight, 5)
        Checkpointer(tmp_path, {"model": model}, frozen=False).save(1)
        model.requires_grad_(False)
        second = nn.Sequential(model, nn.Linear(1, 1)) if wrapped else model
        checkpointer = Checkpointer(tmp_path, {"model": second}, frozen=False)
        for step in (2, 3, 4):
            checkpointer.save(step)
        weights, prefix = pyutils.export_weights(tmp_path), "0." * wrapped
        assert weights[f"{prefix}adapter.weight"].eq(5).all()
        assert f"{prefix}base.0.weight" not in weights

    def test_a_failed_restore_puts_the_adapter_back(self, tmp_path):
        model, last = adapted(), Interrupts()
        checkpointer = Checkpointer(tmp_path, {"m": model, "last": last}, frozen=False)
        checkpointer.save(1)
        nn.init.ones_(model.adapter.weight)
        last.error = KeyboardInterrupt
        with pytest.raises(KeyboardInterrupt):
            checkpointer.restore()
        assert model.adapter.weight.eq(1).all()


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"keep_every": 0}, ValueError),
        ({"interval": -1}, ValueError),
        ({"interval": "1h"}, TypeError),
        ({"frozen": "no"}, ValueError),
        ({"signals": "SIGTERM"}, ValueError),
        ({"signals": [9]}, ValueError),
    ],
)
def test_bad_options(tmp_path, option, error):
    with pytest.raises(error, match=next(iter(option))):
        Checkpointer(tmp_path, {}, **option)


@pytest.mark.cuda
def test_a_background_save_waits_for_queued_work_and_copies_to_pinned_memory(tmp_path):
    from pyutils.checkpoint._tensors import snapshot

    weight = torch.zeros(1 << 24, device="cuda")
    with Checkpointer(tmp_path, {"box": Box(weight)}, background=True) as checkpointer:
        for _ in range(100):
            weight += 1
        checkpointer.save(1)
        weight.zero_()
    assert torch.load(saved(tmp_path)[0] / "rank-0.pt")["objects"]["box"].eq(100).all()
    assert snapshot(weight, pinned=True).is_pinned()

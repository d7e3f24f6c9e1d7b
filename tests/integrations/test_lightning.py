"""`EMACallback` in real runs of Lightning's `Trainer`."""

import math
import os

import pytest
import torch

L = pytest.importorskip("lightning")

from pyutils.integrations.lightning import EMACallback  # noqa: E402
from support.ranks import run_ranks  # noqa: E402
from tests.integrations.lightning_runs import (  # noqa: E402
    DATA,
    DECAY,
    STEPS_PER_EPOCH,
    Model,
    assert_equal,
    average_of,
    check_resume,
    fit,
    make_trainer,
    saver,
    weights,
)

pytestmark = pytest.mark.filterwarnings(
    "error:.*average", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


def test_averages_each_optimizer_step_and_evaluates_the_average():
    make_trainer().fit(plain := Model())
    trainer, model, callback = fit()
    assert callback.ema.num_updates == 3 * STEPS_PER_EPOCH
    expected = [average_of(model.history[: n + 1]) for n in (2, 4, 6)]
    torch.testing.assert_close(model.validated, expected)

    trainer.test(model, verbose=False)
    assert_equal(model.validated[-1], callback.ema.shadow)
    (predicted,) = trainer.predict(model)
    assert_equal(model.state_dict(), plain.state_dict())
    with callback.ema:
        assert_equal(predicted, model.eval()(DATA))


def test_another_module_is_evaluated_as_it_is():
    trainer, _, _ = fit()
    trainer.validate(other := Model(), verbose=False)
    assert_equal(other.validated, other.history)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_killed_and_resumed_run_equals_an_unbroken_one(tmp_path, precision):
    check_resume(tmp_path, lambda: {"precision": precision})


def test_checkpoints_hold_the_average_and_the_trained_weights(tmp_path):
    trainer, model, callback = fit(saver(tmp_path, monitor="loss", mode="max"))
    (path,) = tmp_path.iterdir()
    assert path.name == "0.ckpt"
    assert_equal(weights(Model.load_from_checkpoint(path)), model.validated[0])
    saved = torch.load(path)
    name = "net.0.weight"
    assert_equal(saved["current_model_state"][name], model.history[STEPS_PER_EPOCH][name])
    assert saved["ema_state"]["shadow"][name].data_ptr() == saved["state_dict"][name].data_ptr()

    trainer.test(model, ckpt_path="best", verbose=False)
    assert_equal(model.validated[-1], model.validated[0])
    assert_equal(weights(model), model.history[STEPS_PER_EPOCH])
    assert callback.ema.num_updates == STEPS_PER_EPOCH


def test_a_checkpoint_of_weights_only_holds_the_average_that_was_scored(tmp_path):
    trainer, model, _ = fit(saver(tmp_path, save_top_k=-1, save_weights_only=True))
    assert_equal(weights(model), model.history[-1])
    assert_equal(weights(Model.load_from_checkpoint(tmp_path / "1.ckpt")), model.validated[1])
    trainer.test(model, ckpt_path=tmp_path / "0.ckpt", verbose=False)
    assert_equal(model.validated[-1], model.validated[0])


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skipped_is_not_averaged(fused):
    model, callback = Model(), EMACallback(DECAY, warmup=False)
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    precision = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer = make_trainer(callback, plugins=[precision], max_epochs=2)
    model.net[0].bias.register_hook(lambda g: g * math.inf if trainer.global_step == 1 else g)
    trainer.fit(model)
    assert_equal(model.history.pop(2), model.history[1])
    assert callback.ema.num_updates == 3
    torch.testing.assert_close(callback.ema.shadow, average_of(model.history))


def test_an_error_during_validation_leaves_the_trained_weights_everywhere(tmp_path):
    class Failing(L.Callback):
        def on_validation_batch_end(self, *_):
            raise ZeroDivisionError

        def on_exception(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "rescued.ckpt")  # the average is still applied

    model, callback = Model(), EMACallback(DECAY)
    with pytest.raises(ZeroDivisionError):
        make_trainer(Failing(), callback).fit(model)
    assert_equal(weights(model), model.history[-1])
    saved = torch.load(tmp_path / "rescued.ckpt")
    assert_equal(saved["current_model_state"], model.state_dict())
    assert_equal(saved["state_dict"], callback.ema.model_state_dict())


def test_equals_weight_averaging_and_resumes_from_its_checkpoints(tmp_path):
    def theirs():
        return L.pytorch.callbacks.EMAWeightAveraging(decay=DECAY)

    def ours():
        return EMACallback(DECAY, warmup=False, start_step=1, buffers="average")

    def final_average(callback, *others, **options):
        trainer = make_trainer(callback, *others)
        trainer.fit(Model(), **options)
        trainer.save_checkpoint(tmp_path / "final.ckpt")
        state = torch.load(tmp_path / "final.ckpt")["state_dict"]
        return {name: value for name, value in state.items() if value.is_floating_point()}

    expected = final_average(theirs(), saver(tmp_path, save_top_k=-1))
    results = [
        final_average(ours()),
        final_average(ours(), ckpt_path=tmp_path / "0.ckpt"),
    ]
    torch.testing.assert_close(results, [expected] * 2)


def test_resuming_a_run_that_had_no_average_warns(tmp_path):
    make_trainer(saver(tmp_path), max_epochs=1).fit(first := Model())
    with pytest.warns(UserWarning, match="no average"):
        _, model, callback = fit(ckpt_path=tmp_path / "0.ckpt")
    history = [first.history[-1], *model.history[1:]]
    torch.testing.assert_close(callback.ema.shadow, average_of(history))


def fit_and_test_in_child_processes():
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    trainer, model, callback = fit(devices=2, strategy="ddp_notebook", max_epochs=1)
    scored = trainer.callback_metrics["loss"].item()
    (tested,) = trainer.test(model, verbose=False)
    (alone,) = make_trainer(callback).test(model, verbose=False)
    (trained,) = make_trainer().test(model, verbose=False)
    return scored, tested["loss"], alone["loss"], trained["loss"]


@pytest.mark.slow
def test_the_average_is_tested_after_a_fit_in_child_processes():
    # A fresh process, since one that has run a backward pass cannot fork and run another.
    options = {"world_size": 1, "start_group": False, "timeout": 300}
    ((scored, *tested, trained),) = run_ranks(fit_and_test_in_child_processes, **options)
    assert tested == pytest.approx([scored] * 2, rel=1e-5)
    assert trained != pytest.approx(scored, rel=1e-3)


def test_refusals():
    with pytest.raises(TypeError, match="warm_up"):
        EMACallback(DECAY, warm_up=False)
    with pytest.raises(ValueError, match="two EMACallbacks"):
        fit(EMACallback())
    trainer = make_trainer(strategy=L.pytorch.strategies.ModelParallelStrategy())
    with pytest.raises(ValueError, match="ModelParallelStrategy"):
        EMACallback().setup(trainer, Model(), "fit")

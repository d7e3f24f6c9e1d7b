"""`EMACallback` in real runs of Lightning's `Trainer`."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

L = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from pyutils.integrations.lightning import EMACallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error:.*average", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

DECAY = 0.7
DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
STEPS_PER_EPOCH = 2


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))
        self.history = [weights(self)]
        self.validated = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, x):
        return (self(x) - x).square().mean()

    def validation_step(self, x):
        self.validated.append(weights(self))
        self.log("loss", self.training_step(x), sync_dist=True)

    test_step = validation_step

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.history.append(weights(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(DATA, batch_size=4 // self.trainer.world_size)

    def val_dataloader(self):
        return DataLoader(DATA, batch_size=16)

    test_dataloader = predict_dataloader = val_dataloader


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def average_of(history):
    average = history[0]
    for step in history[1:]:
        average = {name: average[name].lerp(step[name], 1 - DECAY) for name in average}
    return average


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def make_trainer(*callbacks, **options):
    defaults = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "logger": False,
        "num_sanity_val_steps": 0,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
    }
    return L.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(*callbacks, ckpt_path=None, **options):
    model, callback = Model(), EMACallback(DECAY, warmup=False)
    trainer = make_trainer(*callbacks, callback, **options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer, model, callback


def saver(folder, **options):
    return ModelCheckpoint(folder, "{epoch}", auto_insert_metric_name=False, **options)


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


class Killer(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 * STEPS_PER_EPOCH + 1:
            raise ZeroDivisionError


def check_resume(folder, options=dict):
    _, unbroken, expected = fit(**options())
    with pytest.raises(ZeroDivisionError):
        fit(Killer(), saver(folder), **options())
    _, resumed, callback = fit(ckpt_path=folder / "1.ckpt", **options())
    assert_equal(resumed.state_dict(), unbroken.state_dict())
    assert_equal(callback.ema.state_dict(), expected.ema.state_dict())
    resumed.trainer.test(resumed, verbose=False)
    assert_equal(resumed.validated[-1], unbroken.validated[-1])
    return unbroken, expected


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


def test_a_checkpoint_of_weights_only_warns_and_is_evaluated_as_it_is(tmp_path):
    with pytest.warns(UserWarning, match="save_weights_only"):
        trainer, model, _ = fit(saver(tmp_path, save_top_k=-1, save_weights_only=True))
    trainer.test(model, ckpt_path=tmp_path / "0.ckpt", verbose=False)
    assert_equal(model.validated[-1], model.history[STEPS_PER_EPOCH])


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


def test_a_strategy_that_spawns_warns():
    trainer = make_trainer(devices=2, strategy="ddp_spawn")
    with pytest.warns(UserWarning, match="child processes"):
        EMACallback().on_fit_start(trainer, Model())


def test_refusals():
    with pytest.raises(TypeError, match="warm_up"):
        EMACallback(DECAY, warm_up=False)
    with pytest.raises(ValueError, match="two EMACallbacks"):
        fit(EMACallback())
    trainer = make_trainer(strategy=L.pytorch.strategies.ModelParallelStrategy())
    with pytest.raises(ValueError, match="ModelParallelStrategy"):
        EMACallback().setup(trainer, Model(), "fit")

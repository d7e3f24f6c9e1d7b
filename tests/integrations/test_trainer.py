"""`fuse_loss` and `EMACallback` in real runs of transformers' `Trainer`."""

import math
import shutil

import pytest
import torch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from pyutils.integrations.hf import EMACallback, fuse_loss  # noqa: E402
from tests.integrations.tiny import tiny_model  # noqa: E402
from tests.integrations.trainers import (  # noqa: E402
    STEPS,
    Killed,
    Killer,
    Recorder,
    average_of,
    logged,
    make_trainer,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error:fuse_loss", "error:.*average")

DECAY = 0.7
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
SAVED = {"save_strategy": "steps", "save_steps": 2}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def with_ema(folder, **options):
    trainer = make_trainer(folder, **options)
    callback, recorder = EMACallback(trainer, DECAY, warmup=False), Recorder()
    trainer.add_callback(callback)
    trainer.add_callback(recorder)
    return trainer, callback, recorder.history


def evaluation_of(values, folder):
    trainer = make_trainer(folder)
    trainer.model.load_state_dict(values)
    return trainer.evaluate()["eval_loss"]


def saved_weights(folder):
    return weights(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_fused_run_equals_the_stock_run(tmp_path, smoothing):
    stock = make_trainer(tmp_path, label_smoothing_factor=smoothing, **EVALUATED)
    stock.train()
    fused = make_trainer(tmp_path, **EVALUATED)
    fuse_loss(fused.model, label_smoothing=smoothing)
    fused.train()
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(fused, key) == pytest.approx(logged(stock, key), rel=1e-5)
    torch.testing.assert_close(weights(fused.model), weights(stock.model))


def test_averages_each_optimizer_step_and_evaluates_the_average(tmp_path):
    plain = make_trainer(tmp_path)
    plain.train()
    trainer, callback, history = with_ema(tmp_path, **EVALUATED)
    trainer.train()
    assert callback.ema.num_updates == STEPS
    torch.testing.assert_close(callback.ema.shadow, average_of(history, DECAY))
    expected = [evaluation_of(average_of(history[: n + 1], DECAY), tmp_path) for n in (2, 4, 6)]
    assert logged(trainer, "eval_loss") == pytest.approx(expected, rel=1e-6)

    last = pytest.approx(expected[-1], rel=1e-6)
    assert trainer.predict(trainer.eval_dataset).metrics["test_loss"] == last
    assert trainer.evaluate({"a": trainer.eval_dataset})["eval_a_loss"] == last
    assert_equal(weights(trainer.model), weights(plain.model))
    trainer.remove_callback(callback)
    assert trainer.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"] != last


def lora_model():
    return peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM"))


@pytest.mark.parametrize("make_model", [tiny_model, lora_model, lambda: tiny_model().bfloat16()])
def test_a_killed_and_resumed_run_equals_an_unbroken_one(tmp_path, make_model):
    def start(name):
        model = make_model()
        fuse_loss(model)
        return with_ema(tmp_path / name, model=model, save_total_limit=1, **SAVED, **EVALUATED)[:2]

    unbroken, expected = start("unbroken")
    unbroken.train()
    killed, _ = start("broken")
    killed.add_callback(Killer(step=5))
    with pytest.raises(Killed):
        killed.train()
    resumed, callback = start("broken")
    resumed.train(resume_from_checkpoint=True)
    assert_equal(callback.ema.state_dict(), expected.ema.state_dict())
    assert_equal(weights(resumed.model), weights(unbroken.model))
    assert logged(resumed, "eval_loss") == logged(unbroken, "eval_loss")


def test_the_average_is_saved_before_older_checkpoints_are_pruned(tmp_path, monkeypatch):
    trainer, _, _ = with_ema(tmp_path, save_total_limit=1, **SAVED)
    rmtree, seen = shutil.rmtree, []

    def spy(path, **options):
        seen.append(sorted(file.parent.name for file in tmp_path.glob("*/ema.pt")))
        rmtree(path, **options)

    monkeypatch.setattr(shutil, "rmtree", spy)
    trainer.train()
    assert seen == [["checkpoint-2", "checkpoint-4"], ["checkpoint-4", "checkpoint-6"]]


def test_the_best_model_comes_back_with_its_average(tmp_path):
    scores = iter([1, 3, 2, 0])
    trainer, callback, history = with_ema(
        tmp_path,
        compute_metrics=lambda _: {"score": next(scores)},
        metric_for_best_model="score",
        load_best_model_at_end=True,
        save_total_limit=1,
        **SAVED,
        **EVALUATED,
    )
    trainer.train()
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]
    assert_equal(weights(trainer.model), history[4])
    torch.testing.assert_close(callback.ema.shadow, average_of(history[:5], DECAY))
    assert trainer.evaluate()["eval_loss"] == logged(trainer, "eval_loss")[1]


def test_save_model_writes_the_model_that_was_scored_and_keeps_the_trained_weights(tmp_path):
    trainer, callback, history = with_ema(tmp_path, **SAVED)
    trainer.train()
    scored = trainer.evaluate()["eval_loss"]
    trainer.save_model(tmp_path / "final")
    assert evaluation_of(saved_weights(tmp_path / "final"), tmp_path) == scored
    assert_equal(torch.load(tmp_path / "final" / "ema.pt")["trained"], history[-1])
    assert_equal(weights(trainer.model), history[-1])

    with callback.ema:
        trainer.save_model(tmp_path / "averaged")
        trainer.save_model(tmp_path / "during" / "checkpoint-6")
    for name in ("checkpoint-6", "during/checkpoint-6"):
        assert_equal(saved_weights(tmp_path / name), history[-1])
        assert_equal(torch.load(tmp_path / name / "ema.pt"), callback.ema.state_dict())
    assert_equal(saved_weights(tmp_path / "averaged"), callback.ema.shadow)
    assert not (tmp_path / "averaged" / "ema.pt").exists()

    resumed, again, later = with_ema(tmp_path / "resumed", max_steps=1)
    state = transformers.TrainerState(train_batch_size=2)
    state.save_to_json(tmp_path / "final" / "trainer_state.json")
    resumed.train(str(tmp_path / "final"))
    assert_equal(later[0], history[-1])
    torch.testing.assert_close(again.ema.shadow, average_of([*history, later[1]], DECAY))


def test_an_error_during_evaluation_leaves_the_trained_weights(tmp_path):
    trainer, _, history = with_ema(tmp_path, compute_metrics=lambda _: 1 / 0, **EVALUATED)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert_equal(weights(trainer.model), history[2])


def test_resuming_a_run_that_had_no_average_warns(tmp_path):
    make_trainer(tmp_path, **SAVED).train()
    trainer, callback, history = with_ema(tmp_path)
    with pytest.warns(UserWarning, match=r"has no ema\.pt"):
        trainer.train(str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(callback.ema.shadow, average_of(history, DECAY))


def test_a_subclass_that_picks_its_checkpoint_resumes_the_average(tmp_path):
    class Resuming(transformers.Trainer):
        def train(self):
            return super().train(str(tmp_path / "checkpoint-2"))

    unbroken, expected, _ = with_ema(tmp_path, max_steps=3, **SAVED)
    unbroken.train()
    trainer = make_trainer(tmp_path, max_steps=3)
    trainer.__class__ = Resuming
    trainer.add_callback(callback := EMACallback(trainer))
    trainer.train()
    assert_equal(callback.ema.state_dict(), expected.ema.state_dict())


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_step_that_the_scaler_skipped_is_not_averaged(tmp_path, optim):
    trainer, callback, history = with_ema(tmp_path, optim=optim, max_grad_norm=0, max_steps=3)
    # What fp16=True sets up, which accelerate does only for a GPU.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    first = next(trainer.model.parameters())
    first.register_hook(lambda g: g * math.inf if trainer.state.global_step == 1 else g)
    trainer.train()
    assert_equal(history.pop(2), history[1])
    assert callback.ema.num_updates == 2
    torch.testing.assert_close(callback.ema.shadow, average_of(history, DECAY))


def test_a_new_model_gets_a_new_average(tmp_path):
    trainer, callback, history = with_ema(tmp_path, max_steps=2)
    trainer.train()
    trainer.model_init = lambda: tiny_model()
    trainer.train()
    torch.testing.assert_close(callback.ema.shadow, average_of(history[3:], DECAY))


def test_an_average_can_be_loaded_before_training(tmp_path):
    trainer, callback, history = with_ema(tmp_path, max_steps=2)
    start = {name: value * 2 for name, value in weights(trainer.model).items()}
    callback.ema.load_average(start)
    trainer.train()
    torch.testing.assert_close(callback.ema.shadow, average_of([start, *history[1:]], DECAY))


def test_refusals(tmp_path):
    trainer, callback, _ = with_ema(tmp_path)
    with pytest.raises(TypeError, match="Trainer, got float"):
        EMACallback(0.9)
    with pytest.raises(ValueError, match="decay"):
        EMACallback(trainer, 1.5)
    other = make_trainer(tmp_path)
    other.add_callback(callback)
    with pytest.raises(ValueError, match="another Trainer"):
        other.train()
    trainer.add_callback(EMACallback(trainer))
    with pytest.raises(ValueError, match="two EMACallbacks"):
        trainer.train()

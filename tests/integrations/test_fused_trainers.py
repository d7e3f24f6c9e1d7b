"""`fuse_loss` in real runs of transformers' and TRL's trainers."""

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

import tokenizers  # noqa: E402

import pyutils  # noqa: E402
from pyutils import fuse_loss  # noqa: E402
from tests.integrations.tiny import VOCAB, tiny_model  # noqa: E402
from tests.integrations.trainers import logged, make_trainer, samples, weights  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fuse_loss")]

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}


def assert_same_run(actual, expected, keys=("loss", "grad_norm")):
    for key in keys:
        assert logged(actual, key) == pytest.approx(logged(expected, key), rel=1e-5) != []
    torch.testing.assert_close(weights(actual.model), weights(expected.model))


def returned_logits(model):
    """Grows by whether each call returned logits."""
    seen = []
    model.register_forward_hook(lambda _, args, output: seen.append(output.logits is not None))
    return seen


@pytest.mark.parametrize(
    ("model_type", "auto", "smoothing"),
    [
        ("llama", "AutoModelForCausalLM", 0.0),
        ("llama", "AutoModelForCausalLM", 0.1),
        ("distilbert", "AutoModelForMaskedLM", 0.1),
        ("t5", "AutoModelForSeq2SeqLM", 0.0),
    ],
)
def test_a_run_equals_the_stock_run_and_holds_no_logits(tmp_path, model_type, auto, smoothing):
    def start(**arguments):
        model = tiny_model(model_type, auto=getattr(transformers, auto))
        # With smoothing of its own, Trainer weighs a masked model's micro-batches differently.
        arguments["gradient_accumulation_steps"] = 1 if model_type == "distilbert" else 2
        return make_trainer(tmp_path, model, **EVALUATED, **arguments)

    stock, fused = start(label_smoothing_factor=smoothing), start()
    fuse_loss(fused.model, label_smoothing=smoothing)
    seen = returned_logits(fused.model)
    for trainer in (stock, fused):
        torch.manual_seed(0)
        trainer.train()
    assert_same_run(fused, stock, ("loss", "grad_norm", "eval_loss"))
    assert set(seen) == {False}


def test_evaluation_has_no_z_loss_and_has_logits_where_they_are_wanted(tmp_path):
    def compute_metrics(prediction):
        return {"largest": float(prediction.predictions.max())}

    stock, fused = (make_trainer(tmp_path, compute_metrics=compute_metrics) for _ in range(2))
    fuse_loss(fused.model, z_loss=0.1)
    expected, actual = stock.evaluate(), fused.evaluate()
    assert actual["eval_largest"] == expected["eval_largest"]
    assert actual["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-6)
    fused.compute_metrics = None
    assert fused.evaluate()["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-6)


def test_token_stats_in_a_callback(tmp_path):
    class Metrics(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            log_prob, _, prediction = handle.token_stats()
            losses.append(-log_prob[prediction >= 0].mean().item())

    trainer, losses = make_trainer(tmp_path, max_steps=2, gradient_accumulation_steps=1), []
    handle = fuse_loss(trainer.model)
    trainer.add_callback(Metrics())
    trainer.train()
    assert losses == pytest.approx(logged(trainer), rel=1e-5)


class PopsLabels(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        return F.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:])


def with_own_loss(folder, how):
    trainer = make_trainer(folder, max_steps=2, label_smoothing_factor=0.1 * (how == "smoothing"))
    trainer.__class__ = PopsLabels if how == "compute_loss" else transformers.Trainer
    return trainer


@pytest.mark.parametrize("how", ["smoothing", "compute_loss"])
def test_a_loss_outside_the_model_is_right_or_raises_before_any_update(tmp_path, how):
    stock, fused = with_own_loss(tmp_path, how), with_own_loss(tmp_path, how)
    before = weights(fused.model)
    fuse_loss(fused.model, z_loss=0.1)
    with pytest.raises(ValueError, match=r"cannot apply.*give it the labels"):
        fused.train()
    torch.testing.assert_close(weights(fused.model), before, rtol=0, atol=0)

    fuse_loss(fused.model)
    stock.train()
    with pytest.warns(pyutils.PyutilsWarning, match="give it the labels"):
        fused.train()
    assert logged(fused) == logged(stock)


def test_options_carry_over_to_the_model_of_model_init(tmp_path):
    stock = make_trainer(tmp_path, max_steps=2, label_smoothing_factor=0.5)
    fused = make_trainer(tmp_path, max_steps=2)
    stock.model_init = fused.model_init = lambda: tiny_model()
    fuse_loss(first := fused.model, label_smoothing=0.5)
    stock.train()
    fused.train()
    assert fused.model is not first
    assert_same_run(fused, stock)


def trl_trainer(kind, model, folder):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0")
    (backend := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w1", eos_token="w2"
    )
    arguments = {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "bf16": False}
    arguments |= {"learning_rate": 0.5, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
    arguments |= {"output_dir": str(folder), "disable_tqdm": True, "report_to": []}
    options = {"processing_class": tokenizer}
    if kind == "dpo":
        rows = [{"prompt": f"w{i} w9 ", "chosen": "w3 w4", "rejected": "w5"} for i in range(4)]
        data = datasets.Dataset.from_list(rows)
        config = trl.DPOConfig(**arguments)
        return trl.DPOTrainer(model, tiny_model(), config, train_dataset=data, **options)
    data = datasets.Dataset.from_list([{"input_ids": s["labels"].tolist()} for s in samples(4, 0)])
    config = trl.SFTConfig(padding_free=kind == "padding-free", max_length=None, **arguments)
    if kind == "lora":
        torch.manual_seed(0)
        options["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM")
    return trl.SFTTrainer(model, config, train_dataset=data, **options)


@pytest.mark.parametrize("kind", ["sft", "padding-free", "lora", "dpo"])
def test_trl_keeps_its_own_head_and_options_raise(tmp_path, kind):
    def start(fuse_first, **options):
        model = tiny_model()
        if fuse_first:
            fuse_loss(model, **options)
        trainer = trl_trainer(kind, model, tmp_path)
        if not fuse_first:
            fuse_loss(trainer.model, **options)
        return trainer

    stock = trl_trainer(kind, tiny_model(), tmp_path)
    stock.train()
    for fuse_first in (True, False):
        fused = start(fuse_first)
        fused.train()
        assert_same_run(fused, stock)
        smoothed = start(fuse_first, label_smoothing=0.5)
        with pytest.raises(ValueError, match=r"cannot apply.*TRL"):
            smoothed.train()
        assert smoothed.state.global_step == 0

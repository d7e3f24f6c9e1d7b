import copy
import gc
import inspect
import io
import weakref
from pathlib import Path

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

import pyutils  # noqa: E402
from pyutils.integrations.hf import fuse_loss  # noqa: E402
from support.memory import extra_peak_bytes  # noqa: E402
from tests.integrations.tiny import VOCAB, assert_same_step, batch, step, tiny_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:fuse_loss")


@pytest.fixture
def model():
    """It has a tied head and a softcap."""
    return tiny_model("gemma2", unusual_scales=True)


def assert_fused_and_right(model, expected, inputs=None, **tolerance):
    actual = step(model, inputs or batch())
    assert actual.logits is None
    assert_same_step(actual, expected, **tolerance)


def with_lora(model, targets=("q_proj", "v_proj"), **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def test_the_logits_are_gone():
    model, inputs = tiny_model(vocab_size=4096), batch(rows=64, length=64)
    logits_bytes = 64 * 64 * 4096 * 4
    assert extra_peak_bytes(lambda: step(model, inputs)) > 3 * logits_bytes
    fuse_loss(model)
    assert extra_peak_bytes(lambda: step(model, inputs)) < logits_bytes


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("count", [None, 50, torch.tensor(50), torch.tensor([[50]])])
def test_options_apply_in_both_modes(model, training, count):
    inputs = batch()
    logits = model(**inputs).logits[:, :-1].flatten(0, 1)
    target = inputs["labels"][:, 1:].flatten()
    expected = F.cross_entropy(logits, target, label_smoothing=0.1, reduction="sum")
    expected += 0.01 * logits[target != -100].logsumexp(-1).square().sum()
    fuse_loss(model, z_loss=0.5)
    fuse_loss(model, label_smoothing=0.1, z_loss=0.01)
    output = model.train(training)(**inputs, num_items_in_batch=count)
    torch.testing.assert_close(output.loss.squeeze(), expected / (19 if count is None else 50))
    assert output.logits is None


def test_packed_batch_with_shift_labels(model):
    ids = batch(rows=1)["input_ids"]
    shifted = ids.roll(-1).index_fill(1, torch.tensor([4, 11]), -100)
    positions = torch.tensor([[*range(5), *range(7)]])
    inputs = {"input_ids": ids, "position_ids": positions, "labels": ids, "shift_labels": shifted}
    expected = step(model, inputs)
    fuse_loss(model)
    assert_fused_and_right(model, expected, inputs)


def test_packed_batch_equals_its_documents_on_their_own(model):
    documents = [{"input_ids": batch(1, n, seed=n)["input_ids"][0]} for n in (5, 7)]
    padded = pyutils.PadCollator({"labels": -100}, masks={"input_ids": "attention_mask"})
    expected = step(model, padded([{**each, "labels": each["input_ids"]} for each in documents]))
    fuse_loss(model)
    assert_fused_and_right(model, expected, pyutils.PackCollator(multiple_of=8)(documents))


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_tuple_keeps_its_positions_and_labels_may_come_by_position(model_type):
    model, inputs = tiny_model(model_type), batch()
    names = list(inspect.signature(model.forward).parameters)
    arguments = [inputs.get(name) for name in names[: names.index("labels") + 1]]
    expected = model(*arguments, return_dict=False)
    fuse_loss(model)
    output = model(*arguments, return_dict=False)
    torch.testing.assert_close(output[0], expected[0])
    assert output[1] is None
    assert len(output) == len(expected)


def test_without_labels_the_logits_are_real(model):
    ids = batch()["input_ids"]
    expected = model(ids).logits, model.eval().generate(ids, max_new_tokens=3)
    fuse_loss(model)
    actual = model.train()(ids).logits, model.eval().generate(ids, max_new_tokens=3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_save_pretrained_writes_the_same_files(model, tmp_path):
    model.save_pretrained(tmp_path / "stock")
    signature = inspect.signature(model.forward)
    fuse_loss(model)
    model.save_pretrained(tmp_path / "fused")
    stock, fused = ({f.name: f.read_bytes() for f in d.iterdir()} for d in tmp_path.iterdir())
    assert fused == stock
    assert inspect.signature(model.forward) == signature


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_fused_and_independent(model, duplicate):
    expected = step(model, batch())
    handle = fuse_loss(model)
    twin = duplicate(model)
    handle.remove()
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_fused_and_right(twin, expected)


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
def test_a_shallow_copy_runs_its_own_layers(model):
    """As the replicas of DataParallel must."""
    expected = step(model, batch())
    fuse_loss(model)
    replica = model._replicate_for_data_parallel()
    model.lm_head = None
    assert_fused_and_right(replica, expected)


def test_remove(model):
    stock_class, expected = type(model), step(model, batch())
    handle = fuse_loss(model, label_smoothing=0.5)
    handle.remove()
    handle.remove()
    assert type(model) is stock_class
    torch.testing.assert_close(step(model, batch()), expected, rtol=0, atol=0)


def test_the_model_is_freed_without_a_collection():
    model = tiny_model()
    handle, reference = fuse_loss(model), weakref.ref(model)
    step(model, batch())
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
    handle.remove()


def test_an_error_in_forward_leaves_the_head_as_it_was(model):
    fuse_loss(model)
    inputs = batch()
    with pytest.raises(IndexError, match="out of bounds"):
        model(inputs["input_ids"], labels=inputs["input_ids"] + VOCAB)
    assert type(model(inputs["input_ids"]).logits) is torch.Tensor


def test_a_head_that_is_replaced_later_is_found():
    stock, model = tiny_model(), tiny_model()
    fuse_loss(model)
    for each in (stock, model):
        torch.manual_seed(0)
        each.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert_fused_and_right(model, step(stock, batch()))


@pytest.mark.parametrize("fuse_first", [True, False])
def test_lora(model, fuse_first):
    expected = step(with_lora(copy.deepcopy(model)), batch())
    if fuse_first:
        fuse_loss(model)
    model = with_lora(model)
    if not fuse_first:
        fuse_loss(model)
    assert_fused_and_right(model, expected)


def test_a_head_in_modules_to_save(model):
    expected = step(with_lora(copy.deepcopy(model), modules_to_save=["lm_head"]), batch())
    fuse_loss(model)
    assert_fused_and_right(with_lora(model, modules_to_save=["lm_head"]), expected)


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + 1)
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: with_lora(model, ["lm_head"]), "peft.tuners.lora"),
        (hooked, "hooks"),
    ],
)
def test_a_head_that_cannot_be_deferred_is_right_and_warns_once(change, reason):
    model = change(tiny_model())
    expected = step(model, batch())
    fuse_loss(model)
    with pytest.warns(UserWarning, match=reason):
        step(model, batch())
    actual = step(model, batch())
    assert_same_step(actual, expected)
    assert torch.equal(actual.logits, expected.logits)

    fuse_loss(model, label_smoothing=0.3)
    logits, target = expected.logits[:, :-1].flatten(0, 1), batch()["labels"][:, 1:].flatten()
    with pytest.warns(UserWarning, match=reason):
        loss = step(model, batch()).loss
    torch.testing.assert_close(loss, F.cross_entropy(logits, target, label_smoothing=0.3))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_gradient_checkpointing(model, use_reentrant):
    expected = step(model, batch())
    fuse_loss(model)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_fused_and_right(model, expected)


def distance(actual, exact):
    pairs = zip(actual.gradients.values(), exact.gradients.values(), strict=True)
    return torch.cat([(a - b).flatten() for a, b in pairs]).norm()


def assert_as_accurate(actual, stock, exact):
    assert actual.logits is None
    assert actual.loss.dtype == torch.float32
    torch.testing.assert_close(actual.loss, exact.loss, rtol=5e-3, atol=0)
    assert 0 < distance(actual, exact) < 1.25 * distance(stock, exact)


def test_autocast(model):
    exact = step(model, batch())
    with torch.autocast("cpu", torch.bfloat16):
        stock = step(model, batch())
    fuse_loss(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_accurate(step(model, batch()), stock, exact)


def test_bfloat16_weights(model):
    exact = step(copy.deepcopy(model), batch())
    stock = step(model.bfloat16(), batch())
    fuse_loss(model)
    assert_as_accurate(step(model, batch()), stock, exact)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_accelerate_with_mixed_precision(model, fuse_first):
    exact = step(copy.deepcopy(model), batch())
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    stock = step(accelerator.prepare(copy.deepcopy(model)), batch())
    handle = fuse_loss(model) if fuse_first else None
    model = accelerator.prepare(model)
    handle = handle or fuse_loss(model)
    assert_as_accurate(step(model, batch()), stock, exact)

    fuse_loss(model)
    twin = copy.deepcopy(model)
    handle.remove()
    torch.testing.assert_close(step(model, batch()), stock, rtol=0, atol=0)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_as_accurate(step(twin, batch()), stock, exact)


@pytest.mark.compiles
@pytest.mark.slow
def test_compiles_to_one_graph_for_every_length():
    model = tiny_model("gemma2", unusual_scales=True, num_hidden_layers=1, layer_types=None)
    batches = [batch(length=length) for length in (12, 9, 7)]
    expected = [step(model, inputs) for inputs in batches]
    fuse_loss(model)
    torch.compiler.reset()
    backend = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    fullgraph = torch.__version__ >= "2.14"
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph, dynamic=True)
    counts = []
    for inputs, wanted in zip(batches, expected, strict=True):
        assert_fused_and_right(compiled, wanted, inputs)
        counts.append(backend.frame_count)
    assert counts == [counts[0]] * 3 or not fullgraph


def test_a_model_that_version_0_2_0_pickled():
    saved = torch.load(Path(__file__).with_name("fused-by-0.2.0.pt"), weights_only=False)
    ids = torch.arange(8)[None]
    for model in (saved["model"], reloaded(saved["model"])):
        output = model(ids, labels=ids)
        assert output.logits is None
        torch.testing.assert_close(output.loss, saved["loss"])  # with smoothing and z-loss


def test_refusals(model):
    with pytest.raises(TypeError, match="got str"):
        fuse_loss("gpt2")
    with pytest.raises(TypeError, match="ModuleList holds 2"):
        fuse_loss(torch.nn.ModuleList([model, tiny_model()]))
    with pytest.raises(TypeError, match="Gemma2Model has none"):
        fuse_loss(model.model)
    with pytest.raises(ValueError, match="label_smoothing"):
        fuse_loss(model, label_smoothing=1.5)

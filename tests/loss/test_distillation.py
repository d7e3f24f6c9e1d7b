"""``distillation_loss`` against float64 and TRL, and under torch's compilers and wrappers."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from pyutils import distillation_loss
from support.distillation import import_trl_loss, textbook_losses
from support.memory import extra_peak_bytes
from support.ranks import run_ranks
from tests.loss.cases import VIEWS, known_distillations
from tests.loss.reference import DTYPES, assert_rounded, loss_and_grads
from tests.versions import OP_ERROR

each_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])
row_losses = partial(distillation_loss, reduction="none")


def in_float64(student, teacher, **options):
    return loss_and_grads(textbook_losses, [student.double()], teacher.double(), **options)


def check(student, teacher, roundings=32, **options):
    losses, grad = loss_and_grads(row_losses, [student], teacher, **options)
    exact_losses, exact_grad = in_float64(student, teacher, **options)
    wide = torch.promote_types(student.dtype, torch.float32)
    assert_rounded(losses, exact_losses, wide, roundings, cancelled=1.0)
    terms = 1 / options.get("temperature", 1)
    assert_rounded(grad, exact_grad, student.dtype, roundings, cancelled=terms)


@known_distillations
def test_known_values(device, backend, beta, temperature, loss, grad):
    student = torch.tensor([2.0, 1, 0, -1], device=device, requires_grad=True)
    teacher = torch.tensor([0.0, 2, 0, 1], device=device, requires_grad=True)
    result = distillation_loss(student, teacher, beta=beta, temperature=temperature)
    result.backward()
    assert [result.item(), *student.grad.tolist()] == pytest.approx([loss, *grad], abs=1e-6)
    assert teacher.grad is None


@settings(max_examples=150)
@given(
    rows=st.lists(st.integers(1, 11), min_size=1, max_size=3),
    classes=st.sampled_from([2, 5, 8, 21, 70, 128, 2100]),
    views=st.tuples(*[st.sampled_from(list(VIEWS))] * 2),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 2),
    options=st.fixed_dictionaries(
        {
            "beta": st.sampled_from([0, 0.01, 0.5, 0.9, 1]),
            "temperature": st.sampled_from([1.0, 0.6, 2.0]),
            "teacher_temperature": st.sampled_from([None, 0.5]),
            "softcap": st.sampled_from([None, 5.0]),
            "teacher_softcap": st.sampled_from([None, 4.0]),
        }
    ),
)
def test_option_combinations(device, backend, rows, classes, views, dtypes, options):
    torch.manual_seed(0)

    def logits(view, dtype):
        return VIEWS[view](lambda s: (2 * torch.randn(s)).to(device, dtype), (*rows, classes))

    check(*map(logits, views, dtypes), **options)


@each_beta
def test_a_large_vocabulary(device, backend, beta):
    student, teacher = 3 * torch.randn(2, 3, 128256, device=device)
    results = loss_and_grads(row_losses, [student], teacher, beta=beta)
    for result, exact in zip(results, in_float64(student, teacher, beta=beta), strict=True):
        assert_rounded(result, exact, torch.float32, 32)


@each_beta
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [1, 7, 3001])
def test_equal_logits_cost_exactly_nothing(device, backend, beta, dtype, classes):
    student = (5 * torch.randn(9, classes, device=device)).to(dtype)
    teacher = student.to(torch.promote_types(dtype, torch.float32))
    for cap in (None, 7.0):
        options = {"beta": beta, "temperature": 0.7, "softcap": cap, "teacher_softcap": cap}
        losses, grad = loss_and_grads(row_losses, [student], teacher, **options)
        assert not losses.any() and not grad.any()


@each_beta
@pytest.mark.parametrize("classes", [7, 3001])
@pytest.mark.parametrize("distance", [1e-2, 1e-5])
def test_nearly_equal_logits_keep_their_small_gradient(device, backend, beta, classes, distance):
    """Subtracting two softmaxes would leave an error of 1e-6 / distance."""
    teacher = 3 * torch.randn(9, classes, device=device)
    student = teacher + distance * torch.randn_like(teacher)
    options = {"beta": beta, "temperature": 1.5}
    losses, grad = loss_and_grads(row_losses, [student], teacher, **options)
    exact_losses, exact_grad = in_float64(student, teacher, **options)
    assert_rounded(grad, exact_grad, torch.float32, 128)
    assert_close(losses.double(), exact_losses, rtol=1e-5, atol=2e-7 * distance)


@each_beta
def test_two_confident_models_keep_their_small_loss(device, backend, beta):
    student = torch.tensor([[16.3, 0, -1]], device=device)
    teacher = torch.tensor([[16.0, 1, 0]], device=device)
    results = loss_and_grads(row_losses, [student], teacher, beta=beta)
    for result, exact in zip(results, in_float64(student, teacher, beta=beta), strict=True):
        assert_close(result.double(), exact, rtol=1e-4, atol=0)


@each_beta
@pytest.mark.parametrize("offsets", [(1e4, 1e4), (1e4, 0), (-1e4, 1e4)], ids=str)
def test_logits_far_from_zero(device, backend, beta, offsets):
    check(*(torch.randn(5, 300, device=device) + offset for offset in offsets), beta=beta)


@each_beta
def test_logits_far_apart_and_low_temperatures(device, backend, beta):
    student, teacher = torch.randn(2, 12, 300, device=device)
    check(1e4 * student, 1e4 * teacher, beta=beta)
    check(student, student + 0.03 * teacher, beta=beta, temperature=0.04)
    check(student, teacher, 128, beta=beta, temperature=0.1, teacher_temperature=0.04)


@pytest.mark.parametrize("beta", [1e-60, 1e-9, 1 - 1e-9])
def test_a_beta_next_to_an_end(device, backend, beta):
    check(*(30 * torch.randn(2, 12, 300, device=device)), beta=beta)


@pytest.mark.parametrize("beta", [1e-8, 1e-4, 0.05, 0.9999])
@pytest.mark.parametrize("distance", [1, 0.01])
def test_a_beta_near_an_end_keeps_its_digits(device, backend, beta, distance):
    student = torch.randn(8, 1000, device=device)
    teacher = student + distance * torch.randn_like(student)
    losses, grad = loss_and_grads(row_losses, [student], teacher, beta=beta)
    exact_losses, exact_grad = in_float64(student, teacher, beta=beta)
    assert_close(losses.double(), exact_losses, rtol=1e-4, atol=1e-14)
    assert_rounded(grad, exact_grad, torch.float32, 128)


@each_beta
@pytest.mark.parametrize("caps", [(30, None), (None, 30), (30, 50)], ids=str)
def test_a_softcap_leaves_a_masked_class_masked(device, backend, beta, caps):
    logits = torch.tensor([[[2, 1, 0, -math.inf]], [[0, 2, 0, -math.inf]]], device=device)
    options = {"beta": beta, "temperature": 8, "softcap": caps[0], "teacher_softcap": caps[1]}
    losses, grad = loss_and_grads(row_losses, [logits[0]], logits[1], **options)
    exact_losses, exact_grad = in_float64(*logits[..., :3], **options)
    assert_close(losses.double(), exact_losses, rtol=1e-5, atol=0)
    assert_close(grad.double(), torch.nn.functional.pad(exact_grad, (0, 1)), rtol=1e-5, atol=1e-8)


@each_beta
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("classes", [6, 2500])
def test_a_class_masked_on_both_sides_costs_nothing(device, backend, beta, mask, classes):
    student, teacher = torch.randn(2, 5, classes, device=device)
    half = classes // 2
    student[:, :half] = teacher[:, :half] = mask
    options = {"beta": beta, "temperature": 0.5}
    losses, grad = loss_and_grads(row_losses, [student], teacher, **options)
    exact_losses, exact_grad = in_float64(student[:, half:], teacher[:, half:], **options)
    assert_rounded(losses, exact_losses, torch.float32, 32)
    assert_rounded(grad[:, half:], exact_grad, torch.float32, 32)
    assert not grad[:, :half].any()


@each_beta
@pytest.mark.parametrize("side", [0, 1])
def test_a_class_masked_on_one_side(device, backend, beta, side):
    """That is infinite only for a KL whose second distribution lacks the class."""
    logits = torch.randn(2, 5, 70, device=device)
    logits[side, :, 3] = -math.inf
    losses, grad = loss_and_grads(row_losses, [logits[0]], logits[1], beta=beta)
    if beta == side:
        assert losses.isposinf().all()
    else:
        exact_losses, exact_grad = in_float64(*logits.clamp(min=-1000), beta=beta)
        assert_rounded(losses, exact_losses, torch.float32, 32)
        assert_rounded(grad, exact_grad, torch.float32, 32)


@each_beta
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("classes", [6, 100])
def test_a_row_with_no_softmax_is_nan_and_spoils_no_other(device, backend, beta, side, classes):
    logits = torch.randn(2, 4, classes, device=device)
    logits[side, 0, 2], logits[side, 1, 2], logits[side, 2] = math.nan, math.inf, -math.inf
    losses, grad = loss_and_grads(row_losses, [logits[0]], logits[1], beta=beta)
    assert losses.isnan().tolist() == grad.isnan().any(-1).tolist() == [True] * 3 + [False]


@each_beta
@pytest.mark.parametrize("classes", [6, 100])
def test_weights_and_reductions(device, backend, beta, classes):
    student, teacher = torch.randn(2, 2, 3, classes, device=device)
    weight = torch.tensor([[1, 0, 0.5], [0, 2, 1]], device=device)

    def expected(student, divisor):
        return (textbook_losses(student, teacher, beta) * weight).sum() / divisor

    poisoned = [x.masked_fill((weight == 0).unsqueeze(-1), math.nan) for x in (student, teacher)]
    loss = partial(distillation_loss, teacher=poisoned[1], beta=beta, token_weight=weight)
    for divisor, options in [(4.5, {}), (1, {"reduction": "sum"}), (7, {"normalizer": 7})]:
        results = loss_and_grads(loss, poisoned[:1], **options)
        assert_close(results, loss_and_grads(expected, [student], divisor))
    assert_close(
        loss(poisoned[0], reduction="none"), textbook_losses(student, teacher, beta) * weight
    )


def test_a_batch_of_padding_and_no_rows(device, backend):
    student, teacher = torch.randn(2, 3, 9, device=device)
    mask = torch.zeros(3, dtype=torch.bool, device=device)
    for normalizer, value in [(mask.sum(), 0), (None, math.nan)]:
        options = {"token_weight": mask, "normalizer": normalizer}
        loss, grad = loss_and_grads(distillation_loss, [student], teacher, **options)
        assert loss.item() == pytest.approx(value, nan_ok=True) and not grad.any()
    loss, grad = loss_and_grads(distillation_loss, [student[:0]], teacher[:0], reduction="sum")
    assert loss == 0 and grad.shape == (0, 9)


@each_beta
def test_gradcheck_with_learned_weights(device, backend, beta):
    student, teacher = torch.randn(2, 3, 5, dtype=torch.float64, device=device)
    weight = torch.tensor([1.0, 0, 2], dtype=torch.float64, device=device)
    options = {"beta": beta, "temperature": 0.7, "softcap": 3.0}

    def loss(student, weight):
        return distillation_loss(student, teacher, token_weight=weight, **options)

    inputs = student.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(loss, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, inputs)


@each_beta
def test_func_transforms_with_masks(device, backend, beta):
    student, teacher = torch.randn(2, 3, 4, 9, dtype=torch.float64, device=device)
    student[..., 0] = teacher[..., 0] = -math.inf
    student[:, 1] = math.nan
    weight = torch.tensor([1.0, 0, 2, 1], device=device)
    loss = partial(distillation_loss, beta=beta, token_weight=weight)
    grads = torch.func.vmap(torch.func.grad(loss))(student, teacher)
    assert_close(grads[2] / 2, loss_and_grads(loss, [student[2]], teacher[2])[1])


def test_a_teacher_that_ran_in_inference_mode(device, backend):
    student, teacher = torch.randn(2, 4, 9, device=device)
    with torch.inference_mode():
        inferred, mask = teacher.clone(), torch.arange(4, device=device) > 0
    assert_close(
        loss_and_grads(distillation_loss, [student], inferred, token_weight=mask),
        loss_and_grads(distillation_loss, [student], teacher, token_weight=mask.clone()),
    )


def test_slices_are_not_copied(device, native_backend):
    student = torch.randn(4, 65, 4100, device=device)[:, :-1, :4001].requires_grad_()
    teacher = torch.randn(4, 65, 4050, device=device).bfloat16()[:, 1:, :4001]

    def step():
        torch.autograd.grad(distillation_loss(student, teacher, beta=0.5), student)

    assert extra_peak_bytes(step, device) < 1.05 * student.numel() * student.itemsize


@pytest.mark.parametrize("shape", [(37, 3001), (3001, 5)], ids=str)
def test_results_do_not_depend_on_the_thread_count(native_backend, set_threads, shape):
    student, teacher = torch.randn(2, *shape)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(loss_and_grads(row_losses, [student], teacher, beta=0.5))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
@each_beta
def test_it_is_trls_loss(device, beta):
    student, teacher = torch.randn(2, 3, 5, 40, device=device)
    labels = torch.randint(3, (3, 5), device=device) - 100
    options = {"beta": beta, "temperature": 2.0}
    assert_close(
        loss_and_grads(
            distillation_loss, [student], teacher, token_weight=labels != -100, **options
        ),
        loss_and_grads(import_trl_loss(), [student], teacher, labels, **options),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(device, backend, dtype):
    student, teacher = torch.randn(2, 6, 50, device=device)
    with torch.autocast(device, dtype):
        check(student.to(dtype), teacher, beta=0.5)


@pytest.mark.slow
def test_opcheck(device):
    student = torch.randn(2, 9, 3, device=device).bfloat16().movedim(1, -1)
    teacher, weight = torch.randn(2, 3, 9, device=device), torch.rand(2, 3, device=device)
    options, ops = (0.5, 2.0, 1.0, 5.0, 0.0), torch.ops.pyutils
    _, saved = ops.distillation(student, teacher, weight, *options)
    for op, *arguments in [
        (ops.distillation, student.detach().requires_grad_(), teacher, weight),
        (ops.distillation_backward_, torch.empty_like(student), student, teacher, weight, saved),
        (ops.distillation_backward_, student.clone(), None, teacher, weight, saved),
    ]:
        report = torch.library.opcheck(op.default, (*arguments, *options))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_compiled(device, compiling_backend):
    loss = partial(distillation_loss, beta=0.5, temperature=2.0, teacher_softcap=4.0)
    compiled = torch.compile(loss, fullgraph=True)
    for shape in [(2, 3, 9), (3, 4, 20)]:  # the second makes the sizes symbolic
        student, teacher = torch.randn(2, *shape, device=device)
        mask = torch.arange(math.prod(shape[:2]), device=device).view(shape[:2]) % 4 > 0
        assert_close(
            *(loss_and_grads(f, [student], teacher, token_weight=mask) for f in (compiled, loss))
        )


def test_meta_tensors_and_subclasses(backend):
    student, teacher = torch.randn(2, 4, 9)
    loss, grad = loss_and_grads(distillation_loss, [student.to("meta").half()], teacher.to("meta"))
    assert (loss.shape, loss.dtype, grad.shape, grad.is_meta) == ((), torch.float32, (4, 9), True)

    class Tagged(torch.Tensor):
        pass

    tagged = distillation_loss(student.as_subclass(Tagged), teacher)
    assert isinstance(tagged, Tagged)
    assert tagged.item() == pytest.approx(distillation_loss(student, teacher).item())


def train_under_ddp_and_fsdp2():
    torch.manual_seed(0)
    student, teacher, inputs = nn.Linear(6, 40), nn.Linear(6, 40), torch.randn(2, 5, 6)
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(student))
    sharded = fully_shard(copy.deepcopy(student), mesh=init_device_mesh("cpu", (2,)))
    own = inputs[torch.distributed.get_rank()]
    for model in (replicated, sharded):
        distillation_loss(model(own), teacher(own), beta=0.5).backward()
    textbook_losses(student(inputs), teacher(inputs), 0.5).mean().backward()
    assert_close(replicated.module.weight.grad, student.weight.grad)
    assert_close(sharded.weight.grad.full_tensor(), student.weight.grad)


@pytest.mark.slow
def test_ddp_and_fsdp2():
    run_ranks(train_under_ddp_and_fsdp2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"beta": 1.5}, ValueError, r"beta must be in \[0, 1\], got 1.5"),
        ({"beta": math.nan}, ValueError, "beta must be in"),
        ({"temperature": 0}, ValueError, "^temperature must be in"),
        ({"temperature": None}, TypeError, "^temperature must be a number"),
        ({"teacher_temperature": -1}, ValueError, "teacher_temperature must be in"),
        ({"softcap": 0}, ValueError, "^softcap must be in"),
        ({"teacher_softcap": math.inf}, ValueError, "teacher_softcap must be in"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
        ({"reduction": "sum", "normalizer": 2}, ValueError, "needs reduction='mean'"),
        ({"token_weight": torch.ones(4)}, ValueError, r"token_weight must have shape \(3,\)"),
        ({"teacher": torch.ones(3, 7)}, ValueError, r"input\[..., :7\] and teacher\[..., :7\]"),
        ({"teacher": torch.ones(1, 9)}, ValueError, r"teacher has shape \(1, 9\)"),
        ({"teacher": torch.ones(3, 9).long()}, TypeError, "teacher must be float64"),
        ({"teacher": torch.ones(3, 9, device="meta")}, ValueError, "teacher is on meta"),
        ({"teacher": [1.0]}, TypeError, "teacher: expected a tensor"),
        ({"input": torch.ones(3, 0), "teacher": torch.ones(3, 0)}, ValueError, "no classes"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        distillation_loss(**{"input": torch.ones(3, 9), "teacher": torch.ones(3, 9), **change})


def test_the_ops_check_what_the_kernels_will_read(device, native_backend):
    logits, options = torch.randn(3, 9, device=device), (0.5, 1.0, 1.0, 0.0, 0.0)
    losses, saved = torch.ops.pyutils.distillation(logits, logits, None, *options)
    with pytest.raises(OP_ERROR, match="teacher must have the shape"):
        torch.ops.pyutils.distillation(logits, logits[:2], None, *options)
    with pytest.raises(OP_ERROR, match="weight must have 3 elements"):
        torch.ops.pyutils.distillation(logits, logits, losses[:2], *options)
    with pytest.raises(OP_ERROR, match="saved must have 18 elements"):
        torch.ops.pyutils.distillation_backward_(logits, None, logits, losses, saved[:2], *options)

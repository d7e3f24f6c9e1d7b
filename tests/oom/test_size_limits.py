"""Errors that mean "too large" without being torch's own out-of-memory error."""

import pytest
import torch

from pyutils import find_batch_size, is_oom_error

LIMITS = [
    "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true",
    "input tensor must fit into 32-bit index math",
    "upsample_nearest_nhwc only supports output tensors with less than INT_MAX elements",
    "Efficient attention cannot produce valid seed and offset outputs when the batch size "
    "exceeds (65535).",
    "CUDA error: invalid configuration argument\nCUDA kernel errors might be asynchronous",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "GET was unable to find an engine to execute this computation",
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
]


def failing_above(size, error):
    def trial(tried):
        if tried > size:
            raise error

    return trial


@pytest.mark.parametrize(
    "message",
    [
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]: out of memory",
        "NCCL error, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
    ],
)
def test_other_libraries_run_out_of_memory(message):
    assert is_oom_error(RuntimeError(message))
    assert find_batch_size(failing_above(5, RuntimeError(message))) == 5


@pytest.mark.parametrize("message", LIMITS)
def test_a_limit_ends_a_trial_only_above_a_size_that_passed(message, capsys):
    error = RuntimeError(message)
    assert not is_oom_error(error)
    assert find_batch_size(failing_above(20, error)) == 20
    assert f"21 is over a kernel's limit (RuntimeError: {message[:40]}" in capsys.readouterr().out
    with pytest.raises(RuntimeError) as caught:
        find_batch_size(failing_above(4, error))
    assert caught.value is error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("The size of tensor a (65535) must match the size of tensor b (8)"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        ValueError(LIMITS[0]),
    ],
)
def test_any_other_error_stops_the_search_as_itself(error):
    with pytest.raises(type(error)) as caught:
        find_batch_size(failing_above(20, error))
    assert caught.value is error


def test_a_size_that_overflows_in_an_op_is_not_out_of_memory(native_backend):
    with pytest.raises(RuntimeError, match="Storage size calculation overflowed") as caught:
        torch.ops.pyutils.pad([torch.ones(1)] * 4, torch.zeros(()), True, False, 2**61)
    assert not is_oom_error(caught.value)

from collections.abc import Callable
from typing import NamedTuple

import torch


class Job(NamedTuple):
    # New random CPU tensors, always of the same shapes.
    make_inputs: Callable
    # From those tensors, on any device, to a list of results. It may overwrite them.
    run: Callable

    def check(self, results, inputs):
        """Hold ``results`` against what the CPU makes of ``inputs``."""
        expected = self.run(*(tensor.clone() for tensor in inputs))
        for result, value in zip(results, expected, strict=True):
            result = result.cpu()
            assert (result.dtype, result.shape) == (value.dtype, value.shape)
            if value.is_floating_point():
                tolerance = max(torch.finfo(value.dtype).eps, 1e-5)
                assert (result.double() - value).norm() <= tolerance * value.double().norm()
            else:
                assert torch.equal(result, value)

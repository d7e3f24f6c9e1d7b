"""What differs between the versions of torch that the tests run on."""

import pytest
import torch

# What a check inside a compiled op raises. From 2.15, torch.ops does not keep its type.
OP_ERROR = ValueError if torch.__version__ < "2.15" else RuntimeError

needs_old_format = pytest.mark.skipif(
    torch.__version__ >= "2.16", reason="this torch loads only zip files safely"
)
ZIPPED_OR_NOT = [True, pytest.param(False, marks=needs_old_format)]

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)

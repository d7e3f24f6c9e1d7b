"""Public type aliases."""

from typing import TypeAlias

import torch

FloatOrTensor: TypeAlias = float | torch.Tensor

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

def start_tensor_reader(
    keys_of: Callable[[Tensor], int],
    harmless_keys: int,
    address_of: Callable[[Tensor], int] | None,
    may_forge_handles: bool,
    /,
) -> tuple[bool, bool, bool]: ...
def supported_cpu_isas() -> list[str]: ...
def cpu_isa() -> str: ...
def set_cpu_isa(name: str, /) -> None: ...
def enable_cuda(library_path: str, /) -> None: ...
def cuda_device_problem(device: int, /) -> str | None: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
def ema_digest(averages: tuple[Tensor, ...], tensors: tuple[Tensor, ...], /) -> int | None: ...
def try_ema_update(
    averages: tuple[Tensor, ...],
    tensors: tuple[Tensor, ...],
    decays: tuple[float, ...] | Tensor,
    decay_indices: bytes,
    cuda_device: int,
    expected_digest: int | None,
    /,
) -> bool: ...
def try_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    normalizer: Tensor | None,
    ignore_index: int,
    reduction: int,
    smoothing: float,
    z_loss: float,
    softcap: float,
    skip_masked: bool,
    device: torch.device,
    for_backward: bool,
    /,
) -> tuple[Tensor, Any, Any] | None: ...
def try_cross_entropy_backward(
    grad_logits: Tensor,
    logits: Tensor | None,
    grad_loss: Tensor,
    target: Tensor,
    weight: Tensor | None,
    coefficients: Tensor,
    denominator: Tensor,
    softcap: float,
    skip_masked: bool,
    /,
) -> bool: ...

_Layout = tuple[int, bool, bool, int, int, bool, int, bool, torch.dtype | None]

class Column:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def holds_scalars(self) -> bool: ...
    @property
    def records_gradient(self) -> bool: ...
    def allocate(self) -> Tensor: ...
    def lengths(self) -> list[int]: ...
    def write(self, out: Tensor, fill: bytes, /) -> None: ...

def read_column(samples: object, layout: _Layout, /) -> Column | None: ...
def try_join(
    samples: object, layout: _Layout, fills: Mapping[torch.dtype, bytes | None], /
) -> Tensor | None: ...
def try_split_dicts(samples: object, /) -> dict[Hashable, Sequence[Any]] | None: ...
def map_pages(address: int, size: int, /) -> None: ...
def write_mask(out: Tensor, lengths: Sequence[int], pad_left: bool, /) -> bool: ...
def mark_sequences(
    lengths: Sequence[int],
    positions: Tensor,
    sequence_ids: Tensor,
    offsets: Tensor,
    labels: Tensor | None,
    ignored: int,
    /,
) -> None: ...
def best_fit(lengths: np.ndarray, capacity: int, max_count: int, /) -> np.ndarray: ...

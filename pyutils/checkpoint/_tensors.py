"""Finding, copying and comparing the tensors nested in what ``state_dict`` returns."""

import copy
import hashlib
import os
import sys
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyutils._core.nested import KeyPath, leaves, leaves_by_path, map_by_path, map_nested
from pyutils._core.sharding import is_dtensor
from pyutils._core.torch_compat import dtensor_locals, dtensor_with_local

K = TypeVar("K", bound=Hashable)

_WORTH_A_THREAD = 1 << 18
_THREADS = min(8, os.cpu_count() or 1)
_PINNED_BLOCK = 1 << 30
_ALIGNMENT = 64


def replace_leaves(tree: Any, values: Mapping[KeyPath, Any]) -> Any:
    return map_by_path(values.get, tree) if values else tree


def sharded_tensors(tree: Any) -> dict[KeyPath, Any]:
    if "torch.distributed.tensor" not in sys.modules:
        return {}
    return {path: value for path, value in leaves_by_path(tree) if is_dtensor(value)}


def is_dense(value: Any) -> bool:
    """Return whether ``value`` is an ordinary tensor, whose memory holds just its elements."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
        and not (value.is_conj() or value.is_neg())
    )


def is_on_gpu(value: Any) -> bool:
    return is_dense(value) and value.is_cuda


def as_bytes(tensor: Tensor) -> Tensor:
    # Not `view(-1)`, which keeps the arbitrary stride of a single element.
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def tied_names(state: Mapping[str, Any]) -> list[list[str]]:
    """Return the groups of names in a state dict that stand for one tensor."""
    names: dict[Hashable, list[str]] = {}
    for name, value in state.items():
        if is_dense(local := _local(value)) and local.numel():
            names.setdefault(_memory_key(local), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def snapshot(tree: Any, *, pinned: bool = False) -> Any:
    """Return a copy, with its tensors on the CPU, that further training cannot change.

    ``pinned`` memory makes copies from a GPU quicker, and torch keeps it for the next time.
    """
    on_gpus = filter(is_on_gpu, map(_local, leaves(tree))) if pinned else ()
    copies = _copy_to_pinned({_memory_key(tensor): tensor for tensor in on_gpus})

    def copy_leaf(value: Any) -> Any:
        if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
            return copy.deepcopy(value)
        if value.is_meta:
            return value
        if is_dtensor(value) and (local_key := _memory_key(_local(value))) in copies:
            return dtensor_with_local(value, copies[local_key])
        if (key := _memory_key(value)) not in copies:
            copies[key] = value.detach().to("cpu", copy=True)
        return copies[key]

    return map_nested(copy_leaf, tree)


def _copy_to_pinned(tensors: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
    """Pack the copies into a few blocks, since torch rounds each block up to a power of two."""
    sizes = {key: -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for key, x in tensors.items() if x.nbytes}
    remaining = sum(sizes.values())
    free: list[Any] = []  # The unused end of each block.
    copies = {}
    for key, size in sorted(sizes.items(), key=lambda item: -item[1]):
        index = next((i for i, rest in enumerate(free) if len(rest) >= size), len(free))
        if index == len(free):
            wanted = max(size, min(remaining, _PINNED_BLOCK))
            free.append(_pinned_bytes(1 << (wanted - 1).bit_length()).numpy())
        source = tensors[key].detach()
        # Through NumPy each copy gets a storage of its own, which is what `torch.save` writes.
        flat = torch.from_numpy(free[index][: source.nbytes]).view(source.dtype)
        strides = torch.empty_like(source, device="meta").stride()
        copies[key] = flat.as_strided(source.shape, strides).copy_(source, non_blocking=True)
        free[index], remaining = free[index][size:], remaining - size
    for gpu in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
    return copies


def _pinned_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _local(value: Any) -> Any:
    return dtensor_locals([value])[0] if is_dtensor(value) else value


def _memory_key(value: Tensor) -> Hashable:
    """Return what the names of a tied weight have in common. Each has its own tensor object."""
    if is_dense(value):
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)


def digests(tensors: Iterable[tuple[K, Tensor]]) -> dict[K, str]:
    """Return the SHA-256 of each dense tensor's dtype, shape and elements.

    Only a few tensors at a time are copied to the host.
    """
    result: dict[K, str] = {}
    pending: list[tuple[K, Future[str]]] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for key, tensor in tensors:
            on_host = tensor.detach().cpu().contiguous()
            if on_host.nbytes >= _WORTH_A_THREAD:
                with suppress(RuntimeError):  # An exit handler can no longer start threads.
                    pending.append((key, pool.submit(_sha256, on_host)))
                    if len(pending) > _THREADS:
                        wait([pending[-_THREADS - 1][1]])
                    continue
            result[key] = _sha256(on_host)
    return result | {key: future.result() for key, future in pending}


def _sha256(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(as_bytes(tensor).numpy().data)
    return digest.hexdigest()

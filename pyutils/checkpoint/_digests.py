"""Telling tensors apart by their contents."""

import hashlib
import os
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import torch

K = TypeVar("K", bound=Hashable)

_WORTH_A_THREAD = 1 << 18
_THREADS = min(8, os.cpu_count() or 1)


def digests(tensors: Iterable[tuple[K, torch.Tensor]]) -> dict[K, str]:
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


def _sha256(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    # Not `view(-1)`, which keeps the arbitrary stride of a single element.
    digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()

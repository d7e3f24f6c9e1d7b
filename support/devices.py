"""Stand-ins that send CPU tensors down the paths of an accelerator's."""

import torch


class Unreadable(torch.Tensor):
    """A tensor that the host must not wait for."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False

    def item(self) -> float:
        raise AssertionError("the host waited for the device")

    __bool__ = __float__ = item


def on_device(value: float, device: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    tensor = torch.tensor(value, dtype=dtype, device=device)
    return tensor.as_subclass(Unreadable) if tensor.is_cpu else tensor

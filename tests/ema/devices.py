"""Stand-ins that send CPU tensors down the paths of an accelerator's."""

import torch


class Unreadable(torch.Tensor):
    """A tensor that the host must not wait for."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False

    def item(self):
        raise AssertionError("the host waited for the device")

    __bool__ = __float__ = item


def on_device(value, device, dtype=torch.float32):
    tensor = torch.tensor(value, dtype=dtype, device=device)
    return tensor.as_subclass(Unreadable) if tensor.is_cpu else tensor

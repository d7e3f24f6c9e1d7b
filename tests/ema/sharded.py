"""A model for FSDP2 on two ranks."""

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from pyutils import LabelSmoothingCrossEntropy, linear_cross_entropy


class Net(nn.Module):
    """On two ranks, the layers of 5 and 7 rows split unevenly, and the gate leaves one empty."""

    def __init__(self):
        super().__init__()
        self.body, self.gate, self.head = nn.Linear(4, 5), nn.Linear(5, 1), nn.Linear(5, 7)

    def forward(self, x, target):
        hidden = self.body(x).tanh()
        hidden = hidden * self.gate(hidden).sigmoid()
        fused = linear_cross_entropy(hidden, self.head.weight, target, linear_bias=self.head.bias)
        return fused + LabelSmoothingCrossEntropy()(self.head(hidden), target)


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]

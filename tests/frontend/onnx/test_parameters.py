"""Which initializers of an export are trained."""

import torch
from torch import nn

from dojoc.frontend.onnx import import_onnx


class Gated(nn.Module):
    """Each parameter is used as a setting usually is, and the buffer as a parameter."""

    def __init__(self):
        super().__init__()
        self.temperature, self.gate = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.rand(3, 4))
        self.blank, self.relative = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(3, 4))
        self.offset = nn.Buffer(torch.rand(4))

    def forward(self, x):
        x = torch.where(x > 0, x + self.offset, self.blank) * self.gate / self.temperature
        return (x + self.relative).softmax(-1)


def test_the_exporter_s_marks_decide():
    module = Gated().eval()
    graph = import_onnx(torch.onnx.export(module, (torch.ones(3, 4),), verbose=False).model_proto, training=True)
    assert {each.value.name for each in graph.constants if each.trainable} == dict(module.named_parameters()).keys()

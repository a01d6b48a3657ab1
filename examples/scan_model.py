"""A bidirectional gated recurrent layer that uses the operator of scan_operator.py through `torch.library`.

dojoc check examples/scan_model.py:recurrent --ops examples/scan_operator.py --train sgd --loss mse
python examples/scan_model.py scan.onnx    # the same model as ONNX, with the node example::scan
"""

import sys

import torch
from torch import nn


@torch.library.custom_op("example::scan", mutates_args=())
def scan(a: torch.Tensor, x: torch.Tensor, reverse: bool = False) -> torch.Tensor:
    """What PyTorch itself runs, and so what `dojoc check` compares with."""
    h, state = torch.empty_like(x), 0
    for t in range(x.shape[-2])[:: -1 if reverse else 1]:
        h[..., t, :] = state = a[..., t, :] * state + x[..., t, :]
    return h


@scan.register_fake
def _(a, x, reverse=False):
    return torch.empty_like(x)


def previous(tensor, reverse):
    return nn.functional.pad(tensor, (0, 0, -1, 1) if reverse else (0, 0, 1, -1))


def remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0], output)
    ctx.reverse = inputs[2]


def backward(ctx, dh):
    """For eager PyTorch and `torch.compile`. A step compiled with --train uses the operator's own gradients."""
    a, h = ctx.saved_tensors
    dx = scan(previous(a, not ctx.reverse), dh, not ctx.reverse)
    return dx * previous(h, ctx.reverse), dx, None


scan.register_autograd(backward, setup_context=remember)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.value, self.out = (nn.Linear(width, width) for _ in range(3))
        self.scan = scan

    def forward(self, x):
        a = self.gate(x).sigmoid()
        x = (1 - a) * self.value(x)
        return self.out(self.scan(a, x) + self.scan(a, x, reverse=True))


def recurrent(batch=8, steps=128, width=256):
    torch.manual_seed(0)
    return Recurrent(width).eval(), (torch.randn(batch, steps, width),)


def export(path, **sizes):
    def as_node(a, x, reverse=False):
        return torch.onnx.ops.symbolic("example::scan", (a, x), {"reverse": reverse}, dtype=x.dtype, shape=x.shape)

    module, inputs = recurrent(**sizes)
    module.scan = as_node
    torch.onnx.export(module, inputs, path, output_names=["y"], external_data=False, verbose=False)


if __name__ == "__main__":
    export(sys.argv[1])

"""Two recurrences whose number of steps is an argument, for the benchmark of compile time."""

import torch
from torch import Tensor, nn

_BATCH, _WIDTH, _STATES = 8, 256, 16


class _Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.cell(x)[0]


class _Scan(nn.Module):
    """Mamba's selective scan, as the Python loop that runs where its kernel is not installed."""

    def __init__(self) -> None:
        super().__init__()
        self.decay = nn.Parameter(-torch.rand(_WIDTH, _STATES))
        self.step, self.into, self.out = (nn.Linear(_WIDTH, size) for size in (_WIDTH, _STATES, _STATES))

    def forward(self, x: Tensor) -> Tensor:
        step, out = self.step(x).sigmoid()[..., None], self.out(x)
        kept, added = (step * self.decay).exp(), step * x[..., None] * self.into(x)[:, :, None]
        state, results = x.new_zeros(len(x), _WIDTH, _STATES), []
        for at in range(x.shape[1]):
            state = kept[:, at] * state + added[:, at]
            results.append((state @ out[:, at, :, None])[..., 0])
        return torch.stack(results, 1)


def lstm(steps: int = 64) -> tuple[nn.Module, tuple[Tensor]]:
    return _Lstm().eval(), (torch.randn(_BATCH, steps, _WIDTH),)


def scan(steps: int = 64) -> tuple[nn.Module, tuple[Tensor]]:
    return _Scan().eval(), (torch.randn(_BATCH, steps, _WIDTH),)

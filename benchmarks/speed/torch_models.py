"""fedweave's `mlp`, `cnn` and ResNets in PyTorch, with the same sizes and initialisers."""

import numpy as np
import torch
from torch import nn
from workloads import BATCH, RATE, Rows


class Block(nn.Module):
    def __init__(self, inputs: int, filters: int, stride: int) -> None:
        super().__init__()
        first, second = normed(inputs, filters, 3, stride), normed(filters, filters, 3, 1)
        self.path = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = normed(inputs, filters, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


def normed(inputs: int, filters: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, filters, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(2, filters))


def build(name: str, inputs: int) -> nn.Module:
    torch.manual_seed(0)
    if name == "mlp":
        layers = [nn.Flatten(), nn.Linear(inputs, 200), nn.ReLU(), nn.Linear(200, 10)]
    elif name == "cnn":
        layers = [nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)]
    elif name == "resnet18":
        layers = [normed(3, 64, 3, 1), nn.ReLU(), Block(64, 64, 1), Block(64, 64, 1)]
        for filters in (128, 256, 512):
            layers += [Block(filters // 2, filters, 2), Block(filters, filters, 1)]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    else:
        layers = [normed(3, 16, 3, 1), nn.ReLU(), Block(16, 16, 1), Block(16, 32, 2)]
        layers += [Block(32, 64, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(*layers)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            unbiased = layer.bias is None
            (nn.init.kaiming_normal_ if unbiased else nn.init.xavier_uniform_)(layer.weight)
            if not unbiased:
                nn.init.zeros_(layer.bias)
    return model.to(memory_format=torch.channels_last)  # which is faster on a CPU


def as_tensors(rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.from_numpy(rows[0])
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x, torch.from_numpy(np.int64(rows[1]))


def train(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.train().parameters(), RATE)
    for batch in zip(x.split(BATCH), y.split(BATCH), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, rows: Rows) -> float:
    x, y = (part.to(next(model.parameters()).device) for part in as_tensors(rows))
    guesses = torch.cat([model.eval()(part).argmax(1) for part in x.split(100)])
    return (guesses == y).float().mean().item()

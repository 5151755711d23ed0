"""compiled.py eager|default|reduce-overhead: a chain of element-wise operations, which a compiler fuses."""

import sys

import torch


def loss_of(layer, batch):
    hidden = layer(batch)
    for _ in range(8):
        hidden = hidden.sin()
    return hidden.sum()


if sys.argv[1] != "eager":
    loss_of = torch.compile(loss_of, mode=sys.argv[1])
layer = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(layer.parameters())
while True:
    loss_of(layer, torch.empty(16384, 1024, device="cuda")).backward()
    optimizer.step()
    optimizer.zero_grad()

"""The model of the plain, Fabric and Lightning scripts."""

import torch

WIDTH, LAYERS, BATCH_SIZE = 2048, 8, 64
WEIGHT_BYTES = 4 * LAYERS * (WIDTH + 1) * WIDTH


def network():
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def loader():
    return torch.utils.data.DataLoader(torch.ones(1, WIDTH).expand(100_000, -1), BATCH_SIZE)

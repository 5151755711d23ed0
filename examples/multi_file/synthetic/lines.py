import torch


def noisy_line(slope, points, device):
    x = torch.linspace(-1, 1, points, device=device)
    return x, slope * x + 0.01 * torch.randn_like(x)

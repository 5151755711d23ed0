import torch


def fit_slope(x, y, steps, rate):
    slope = torch.zeros((), device=x.device, requires_grad=True)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad((slope * x - y).square().mean(), slope)
        slope = slope - rate * gradient
    return slope.item()

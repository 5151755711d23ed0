"""Seeded chains of integer operations must give on the stand-in what they give on the CPU."""

import random
import threading

import torch

OPERATIONS = [
    lambda x: x * 3 - 1,
    lambda x: x % 7,
    lambda x: 2 ** (x % 5),
    lambda x: x.clone().add_(x),
    lambda x: x.cumsum(0) % 50,
    lambda x: x[x % 2 == 0],
    lambda x: x.flip(0)[::2],
    lambda x: torch.cat([x, x + 1])[:5000],
    lambda x: x.sort().values,
    lambda x: x.unique(),
    lambda x: torch.unique_consecutive(x, return_counts=True)[1],
    lambda x: torch.bincount(x.abs() % 20),
    lambda x: x.repeat_interleave(x.abs() % 3)[:5000],
    lambda x: torch.where(x > 3, x, 0),
    lambda x: x.masked_fill(x < 2, -100),
    lambda x: x.clone().index_put_((x.abs() % len(x),), torch.ones_like(x), accumulate=True),
    lambda x: torch.nn.functional.one_hot(x.abs() % 5, 5).sum(0),
    lambda x: torch.nn.functional.pad(x, (1, 2), value=9),
    lambda x: (x.float() / 2).floor().long(),
    lambda x: x.nonzero().flatten(),
    lambda x: torch.stack(torch._foreach_add([x, x], 2)).amax(0),
    lambda x: x.expand(3, -1).triu().sum(0),
    lambda x: torch.empty_like(x).copy_(x).int().long(),
]


def compare(seed):
    choose = random.Random(seed)
    wanted = torch.randint(-9, 9, (choose.choice([1, 17, 4000]),), generator=torch.Generator().manual_seed(seed))
    found = wanted.cuda()
    for operation in choose.choices(OPERATIONS, k=8):
        if len(wanted):
            wanted, found = operation(wanted), operation(found)
    agreed.append(found.tolist() == wanted.tolist() and int(found.sum()) == int(wanted.sum()))


agreed = []
for seed in range(200):
    compare(seed)
thread = threading.Thread(target=compare, args=(200,))
thread.start()
thread.join()
assert agreed == [True] * 201, [seed for seed, same in enumerate(agreed) if not same]

"""A loop that keeps its state wherever scripts do, and ends by `break`. Then a second one. Its argument is JSON."""

import copy
import json
import os
import sys
from types import SimpleNamespace

import torch
from witness import checksum, see

config = json.loads(sys.argv[1])


class Noisy(torch.nn.Linear):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return super().forward(batch) * self.calls


class Stopper:
    def __init__(self):
        self.bad = 0


class Runner:
    def __init__(self):
        self.model, self.stopper = torch.nn.Sequential(Noisy(2, 2)), Stopper()
        self.model.register_buffer("ballast", torch.zeros(5 * 2**20))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)

    def epochs(self, loader):
        if "STOCK" in os.environ:
            return ((epoch, loader) for epoch in range(9))
        from cumulus import CumulusJob

        return CumulusJob().epochs(9, loader, self.model, self.optimizer)

    def fit(self, name):
        state, best, best_name = SimpleNamespace(step=0), copy.deepcopy(self.model.state_dict()), None
        average, best_model = copy.deepcopy(self.model), None
        for epoch, batches in self.epochs([torch.ones(2), torch.zeros(2)]):
            for batch in batches:
                self.model(batch).square().sum().backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                state.step += 1
                see(f"{name} {state.step}")
                if config.get("fails at") == state.step and "STOP_AT" in os.environ:
                    raise KeyError
            if epoch == 0:
                best, best_name = copy.deepcopy(self.model.state_dict()), f"epoch-{epoch}"
                if config.get("copies"):
                    average.load_state_dict(best)
                    best_model = copy.deepcopy(self.model)
            self.stopper.bad += 1
            if self.stopper.bad == 3:
                break
        see("end", name, best_name, bool(best_model), checksum(best.values()), checksum(self.model.parameters()))


torch.manual_seed(0)
for name in ("first", "second"):
    Runner().fit(name)

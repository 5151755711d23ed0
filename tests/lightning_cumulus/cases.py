"""Settings of the toy script, and places at which to signal it. The benchmark uses them too."""

PLACES = ["train 0 0", "train 0 3", "train 0 5", "train 1 1", "validation 1 1", "train 2 2"]

CASES = {
    "no workers": {},
    "workers": {"workers": 2},
    "persistent workers": {"workers": 2, "persistent": True},
    "persistent workers, cut short": {
        "workers": 2,
        "persistent": True,
        "samples": 64,
        "trainer": {"limit_train_batches": 7},
    },
    "user generator": {"data": "generator"},
    "sampler that shuffles in place": {"data": "in_place"},
    "the same with persistent workers": {"data": "in_place", "workers": 2, "persistent": True},
    "sampler that draws as it goes": {"data": "lazy"},
    "the same with workers": {"data": "lazy", "workers": 1},
    "dataset's own generator": {"data": "own_generator"},
    "the same in persistent workers": {"data": "own_generator", "workers": 2, "persistent": True},
    "DataLoader subclass": {"data": "subclass"},
    "two loaders, cycled": {"data": "max_size_cycle"},
    "stateful loader": {"data": "stateful"},
    "stateful loader with workers": {"data": "stateful", "workers": 2},
    "stream": {"data": "stream"},
    "stream with persistent workers": {"data": "stream", "workers": 2, "persistent": True},
    "reloaded loaders": {"trainer": {"reload_dataloaders_every_n_epochs": 2}},
    "accumulation": {"trainer": {"accumulate_grad_batches": 2}},
    "accumulation scheduler": {"callbacks": ["accumulation"]},
    "manual optimisation": {"manual": True, "samples": 28},
    "bf16 autocast": {"trainer": {"precision": "bf16-mixed"}},
    "loss scaling": {"scaler": True},
    "OneCycle": {"scheduler": "one_cycle"},
    "plateau": {"scheduler": "plateau", "worsens": 1},
    "early stopping": {
        "callbacks": ["early_stopping", "best"],
        "worsens": 1,
        "trainer": {"max_epochs": 9, "logger": True},
    },
    "weight averaging": {"callbacks": ["averaging"], "batch_norm": True},
    "validation within the epoch": {"trainer": {"val_check_interval": 2}},
    "max_steps": {"trainer": {"max_steps": 15, "max_epochs": None}},
}

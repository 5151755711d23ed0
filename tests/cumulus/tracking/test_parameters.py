from argparse import Namespace
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

from omegaconf import OmegaConf

from cumulus.tracking.parameters import flattened


@dataclass
class Data:
    sizes: tuple = (1, 2)
    password: str = field(default="hunter2", repr=False)


def test_each_setting_gets_a_name_of_its_own():
    values = Namespace(optimizer=partial(Fraction, denominator=3), data=Data(), layers=[{"width": 8}], _private=1)

    assert flattened(values) == {
        "optimizer/_target_": "fractions.Fraction",
        "optimizer/denominator": 3,
        "data/sizes": "(1, 2)",
        "layers/0/width": 8,
    }


def test_a_config_is_resolved_as_far_as_it_can_be():
    config = OmegaConf.create({"lr": 0.1, "model": {"lr": "${lr}", "betas": ["${lr}", 1], "a": "???", "b": "${no}"}})

    assert flattened(config) == {
        "lr": 0.1,
        "model/lr": 0.1,
        "model/betas": [0.1, 1],
        "model/a": "???",
        "model/b": "???",
    }


def test_values_are_the_same_in_every_process_and_a_cycle_ends():
    values = {"thing": object(), "names": {"b", "a"}}
    values["again"] = values

    assert flattened(values) == {"thing": "<object object>", "names": ["a", "b"]}

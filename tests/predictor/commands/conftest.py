import json
import sys
from dataclasses import dataclass

import pytest

from cumulus.text.console import run_app
from cumulus_predictor.commands import app

SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 32000,
}


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cumulus(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in a folder that holds a model folder named `small`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "small").mkdir()
    (tmp_path / "small" / "config.json").write_text(json.dumps(SMALL_LLAMA))

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["cumulus", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as ending:
            run_app(app)
        return Result(ending.value.code, *capsys.readouterr())

    return run

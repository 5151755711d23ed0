"""Finds a line's slope. Its two imports and its settings file travel with it, though no one lists them."""

from pathlib import Path

import torch
import yaml
from fitting import fit_slope
from synthetic.lines import noisy_line

settings = yaml.safe_load(Path("settings.yaml").read_text())

device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = noisy_line(**settings["line"], device=device)
print(f"slope {fit_slope(x, y, **settings['descent']):.1f}")

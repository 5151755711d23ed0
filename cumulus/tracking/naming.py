"""Names that tell runs apart in a list, such as `train 3f9a61c2 lr=0.01`."""

import re
import sys
from collections.abc import Iterable

_SETTING = re.compile(r"(?<!\S)(?:--([\w./-]+)[= ]|\+*([\w./@-]+)=)((?!--)[\w.+-]{1,20})(?!\S)")
_SECRET = re.compile(r"(token|key|secret|pass|passw(or)?d|pwd|auth|credentials?)$", re.IGNORECASE)
_LONGEST_SETTINGS = 80


def run_name(title: str, run_id: str, settings: str = "") -> str:
    """The id comes first, since MLflow's table cuts long names short."""
    return f"{title} {run_id} {settings}".rstrip()


def short_id(run_id: str) -> str:
    """A job's id is short already, and a task's ends in its index."""
    return run_id if "_" in run_id else run_id[:8]


def settings_in(arguments: Iterable[str]) -> str:
    """The short values among `--lr 0.1`, `--lr=0.1` and `lr=0.1`, less those whose name suggests a secret."""
    pairs = {flag or name: value for flag, name, value in _SETTING.findall(" ".join(arguments))}
    shown = ""
    for name, value in pairs.items():
        if not _SECRET.search(name) and len(longer := f"{shown} {name}={value}".lstrip()) <= _LONGEST_SETTINGS:
            shown = longer
    return shown


def hydra_overrides() -> list[str]:
    """Those of the task that Hydra is running in this process. In a multirun they differ from fit to fit."""
    config = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if config is None or not config.initialized():
        return []
    from_hydra = config.get().overrides.task
    # Iterating would resolve interpolations, which can fail.
    return list(sys.modules["omegaconf"].OmegaConf.to_container(from_hydra))

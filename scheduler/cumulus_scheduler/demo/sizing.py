"""How the demo's Lightning job is sized: by a rehearsal where one can run, and otherwise from hints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cumulus.units import format_size
from cumulus_predictor.rehearsal.readiness import obstacles
from cumulus_scheduler.client import CumulusClient

_HINTS: dict[str, Any] = {
    "model_architecture": {"architecture_type": "transformer", "num_layers": 2, "hidden_dim": 64, "num_heads": 4},
    "training_config": {"batch_size": 32, "sequence_length": 8, "precision": "fp32"},
    "rehearse": False,
}


def sizing_options(client: CumulusClient, script: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Options of `submit` that give the script a share of a GPU. Its submission reuses the rehearsal made here."""
    if found := obstacles():
        say(f"A rehearsal would need no hints, but cannot run here. {' '.join(found)}")
    else:
        plan = client.dry_run(script, project=script.parent, rehearse=True)
        say(f"It asks for {plan.sizing}.")
        if plan.estimate is not None:
            if lines := plan.estimate.get("lines"):
                say("The lines that hold the most at the peak:")
                for line in lines[:3]:
                    place = f"{Path(line['file']).name}:{line['number']}"
                    say(f"  {format_size(line['size_bytes']):>8}  {place}  {line['code'][:70]}")
            return {"rehearse": True}
    say("It is sized from its layers, width and batch size instead.")
    return _HINTS

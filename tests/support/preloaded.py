"""What the fork server of `warm` has done before it starts any script."""

import gc
import pkgutil
from contextlib import suppress
from importlib import import_module

# Building the first optimizer imports torch._dynamo, and logging with Lightning imports OmegaConf.
LIBRARIES = [
    "torch._dynamo",
    "lightning",
    "omegaconf",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
]
# Not the integrations, whose import changes the trainers, nor the runs, whose import notes the working folder.
PACKAGES = [
    "cumulus.process",
    "cumulus.profiles",
    "cumulus.storage",
    "cumulus.training.data",
    "cumulus.training.saving",
    "cumulus.training.state",
]
MODULES = ["cumulus.runs.attempt", "cumulus.tracking.events", "cumulus.tracking.outbox", "cumulus.vram.meter"]

for package in PACKAGES:
    MODULES += [module.name for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}.")]
for name in [*LIBRARIES, *MODULES]:
    with suppress(ImportError):
        import_module(name)

# A script's collector would write to each of these objects, and so make the script copy all the server's memory.
gc.freeze()

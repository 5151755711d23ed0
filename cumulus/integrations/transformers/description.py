"""A Trainer in the terms of others: what its fit is known by, its parameters for MLflow, and its workload."""

import dataclasses
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from transformers.trainer import Trainer

from cumulus.tracking.parameters import flattened
from cumulus.training.identity import describe_loader, digest, hyperparameters, layout
from cumulus.training.marks import FitMarks
from cumulus.training.state.contents import contents
from cumulus.vram.description import Batches, describe_workload

# Scripts make these up anew in each attempt, or they follow the machine.
_OF_ONE_ATTEMPT = re.compile(
    r".*_(dir|token)|(.*_)?rank|run_name|resume_from_checkpoint|report_to|disable_tqdm|project"
    r"|(_|hub_|trackio_|dataloader_|ddp_|log_).*|.*num_proc"
)
_ROWS_SAMPLED = 16


def marks_of(trainer: Any, start: str | None, finished: Sequence[tuple[str, str]]) -> FitMarks:
    """`start` is a checkpoint of another run that the script starts from."""
    model, arguments = trainer.model, trainer.args.to_dict()
    # Without those left at their defaults, to which each release of transformers adds.
    defaults = {item.name: item.default for item in dataclasses.fields(trainer.args)}
    arguments = {name: value for name, value in arguments.items() if value != defaults.get(name)}
    settings = {
        "trainer": contents([type(trainer), hyperparameters(trainer)], "settings"),
        "model": contents([type(model), _adapters(model)]),
        "parameter shapes": layout(model),
        "arguments": contents({key: value for key, value in arguments.items() if not _OF_ONE_ATTEMPT.fullmatch(key)}),
        "dataset": digest(describe_loader(trainer.train_dataset)),
        "first checkpoint": start and contents(start),
    }
    origins = [trainer.args.output_dir, getattr(model, "name_or_path", None), _rows(trainer.train_dataset)]
    # The Trainer seeds everything but the model, so a new head's first weights differ between attempts.
    return FitMarks.take(settings, origins, (), finished)


def _rows(dataset: Any) -> object:
    """A `datasets` table is known by its rows: its files and its fingerprint may be new in each attempt."""
    if hasattr(dataset, "cache_files"):
        with suppress(Exception):  # One that only looks like it is taken as any other dataset.
            rows = range(0, len(dataset), max(1, len(dataset) // _ROWS_SAMPLED))
            return dataset.with_format("arrow")[list(rows)].to_pydict()
    return dataset


def _adapters(model: Any) -> dict[str, Any]:
    configs = getattr(model, "peft_config", {})
    return {name: {**config.to_dict(), "base_model_name_or_path": None} for name, config in configs.items()}


def parameters_of(trainer: Any) -> dict[str, object]:
    """Under the names that `report_to="mlflow"` uses. `to_dict` has replaced the tokens."""
    model, adapters = trainer.model, _adapters(trainer.model)
    own = {"model": title_of(trainer), "peft": adapters.get("default", adapters)}
    values = flattened({**trainer.args.to_dict(), **own})
    return {"model_class": type(model).__name__} | {
        name: value for name, value in values.items() if str(value) not in ("None", "{}", "[]")
    }


def title_of(trainer: Any) -> str:
    return str(getattr(trainer.model, "name_or_path", None) or type(trainer.model).__name__)


def workload_of(trainer: Any, batches: Batches) -> dict[str, Any] | None:
    """None where the predictor would learn the memory of something else, such as a second model or another loss."""
    args = trainer.args
    has_own_step = any(
        getattr(type(trainer), name) is not getattr(Trainer, name) for name in ("compute_loss", "training_step")
    )
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if has_own_step or is_sharded or args.use_liger_kernel or args.torch_compile or args.n_gpu > 1:
        return None
    counts = {"gpu_count": args.world_size, "gradient_accumulation": args.gradient_accumulation_steps}
    return describe_workload(
        trainer.model,
        [getattr(trainer.optimizer, "optimizer", trainer.optimizer)],
        batches,
        is_ddp=isinstance(trainer.model_wrapped, DistributedDataParallel),
        trainer="transformers",
        autocast_dtype="bf16" if args.bf16 else "fp16" if args.fp16 else "none",
        **{name: count for name, count in counts.items() if count > 1},
    )

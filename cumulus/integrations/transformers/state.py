"""What a rank holds that the Trainer's checkpoint lacks: running sums, the callbacks' counters, generators."""

from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers.trainer_callback import ExportableState

from cumulus.training.data.randomness import RandomState, has_cudnn_dropout
from cumulus.training.state.buckets import BucketOrder
from cumulus.training.state.outline import outline
from cumulus.training.state.tensors import tensors_outline
from cumulus.training.state.variables import Variables

# TRL notes there which weights its vLLM has, and a new process has a new vLLM.
_OF_THE_PROCESS = "_last_loaded_step"
_SET_BY_A_RESUME = ("_initial_global_step", "_globalstep_last_logged")


class RankState:
    """It is made when training begins, with the model on its device."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._random, self._variables = trainer, RandomState(trainer.args.device), Variables()
        self._variables.note(self._namespaces())
        self.buckets = BucketOrder(trainer.model_wrapped)

    def capture(self) -> dict[str, Any]:
        trainer = self._trainer
        variables = self._variables.capture(self._namespaces())
        variables["trainer"]["values"].pop(_OF_THE_PROCESS, None)
        exported = {name: item for name, item in self._callbacks().items() if isinstance(item, ExportableState)}
        return {
            "random": self._random.capture(),
            "variables": variables,
            "exported": {name: item.state().get("attributes", {}) for name, item in exported.items()},
            "outlines": self._outlines(),
            "bucket_order": list(self.buckets.order),
            "steps": {name: value for name, value in vars(trainer).items() if name in _SET_BY_A_RESUME},
            "evaluation_loaders": list(getattr(trainer, "_eval_dataloaders", ())),
        }

    def prepare(self, saved: dict[str, Any]) -> None:
        """Once, before `restore`."""
        trainer = self._trainer
        vars(trainer).update(saved["steps"])
        self.buckets.rehearse(saved["bucket_order"])
        # Persistent workers take a random number when they start, and none when they are used again.
        for name in saved["evaluation_loaders"]:
            next(iter(trainer.get_eval_dataloader(None if name == "eval" else name)), None)

    def restore(self, saved: dict[str, Any]) -> list[str]:
        """Returns what differs all the same."""
        trainer = self._trainer
        flags = self._variables.restore(self._namespaces(), saved["variables"])
        for name, callback in self._callbacks().items():
            vars(callback).update(saved["exported"].get(name, {}))
        self._random.restore(saved["random"])
        changed = [name for name, value in self._outlines().items() if saved["outlines"].get(name, value) != value]
        differences = [f"the Trainer's checkpoint does not bring back all of {name}" for name in changed]
        if flags:
            differences.append(f"the flags {', '.join(flags)} start anew")
        if trainer.args.n_gpu > 1:
            differences.append("under DataParallel only the first GPU's random state is kept")
        if has_cudnn_dropout(trainer.model, trainer.args.device):
            differences.append("cuDNN's dropout in a recurrent layer cannot be saved, so its masks differ")
        if saved["evaluation_loaders"] and trainer.args.dataloader_num_workers:
            differences.append("if the evaluation's persistent workers draw random numbers, those start anew")
        if getattr(trainer, "use_vllm", False):
            differences.append("vLLM samples with a generator of its own")
        return differences

    def _callbacks(self) -> dict[str, Any]:
        """Without the progress bars and loggers, whose state is that of one process."""
        callbacks, counts = {}, Counter[str]()
        for callback in self._trainer.callback_handler.callbacks:
            name, package = type(callback).__name__, type(callback).__module__.partition(".")[0]
            if isinstance(callback, ExportableState) or package not in ("transformers", "cumulus"):
                counts[name] += 1
                callbacks[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
        return callbacks

    def _namespaces(self) -> dict[str, dict[str, Any]]:
        return {name: vars(owner) for name, owner in {**self._callbacks(), "trainer": self._trainer}.items()}

    def _outlines(self) -> dict[str, int]:
        """Of each model, and of the tensors that callbacks hold, such as an average of the weights."""
        outlines = {}
        for place, values in self._namespaces().items():
            for name, value in values.items():
                if isinstance(value, torch.nn.Module) and name not in ("model_wrapped", "deepspeed"):
                    outlines[f"{place}.{name}"] = tensors_outline(value.parameters())
                elif place != "trainer" and (tensors := list(filter(torch.is_tensor, tree_leaves(value)))):
                    outlines[f"{place}.{name}"] = outline(tensors)
        return outlines

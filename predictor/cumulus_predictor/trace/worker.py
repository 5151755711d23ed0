"""The process that traces. It reads requests from standard input, and writes each result to the file it names."""

import json
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from cumulus.errors import CumulusError
from cumulus_predictor.jobs import adapters, build_job
from cumulus_predictor.jobs.loop import TORCH_OPTIMIZERS, ModelJob, phases
from cumulus_predictor.kinds.workload import KINDS, Workload
from cumulus_predictor.memory import optimizers
from cumulus_predictor.memory.timeline import (
    ACTIVATIONS,
    BACKWARD_SCRATCH,
    EMA,
    GRADIENTS,
    OPTIMIZER_SCRATCH,
    OPTIMIZER_STATE,
    ROOT_UNIT,
    WEIGHTS,
    WORKSPACE,
    Timeline,
)
from cumulus_predictor.plan import Plan
from cumulus_predictor.trace import cache, kernels
from cumulus_predictor.trace.recorder import Recorder, UntraceableError

_KINDS = {"forward": ACTIVATIONS, "backward": BACKWARD_SCRATCH, "optimizer": OPTIMIZER_SCRATCH}


def trace(plan: Plan) -> Timeline:
    kernels.settings["groups_keys"] = plan.groups_keys or plan.attention == "flash"
    kernels.settings["may_use_flash"] = plan.may_use_flash
    job = build_job(plan, "meta")
    recorder = Recorder()
    timeline = recorder.timeline
    units = _load(job, plan, recorder)
    for optimizer in job.optimizers or ():
        for group in optimizer.param_groups:  # On CUDA, PyTorch's default is the foreach kernel.
            if (
                group.get("foreach", False) is None
                and not group.get("fused")
                and type(optimizer).__name__ != "Adafactor"
            ):
                group["foreach"] = True
    seen: set[str] = set()
    with recorder:
        for phase in phases(job, plan):
            if phase == "updated":
                _finish_update(job, plan, recorder, first=phase not in seen)
            else:
                timeline.begin(phase)
                recorder.kind = _KINDS[phase]
            if phase in ("forward", "backward") and phase not in seen:
                timeline.allocate(plan.workspace_bytes, WORKSPACE)
            for parameter in job.trained() if phase in ("forward", "optimizer") else ():
                if parameter.grad is not None:
                    number = recorder.number(parameter.grad)
                    timeline.kinds[number], timeline.units[number] = GRADIENTS, units.get(parameter, ROOT_UNIT)
            seen.add(phase)
    return replace(timeline, events=timeline.events.copy(), notes=(*job.notes, *sorted(recorder.notes)))


def _load(job: ModelJob, plan: Plan, recorder: Recorder) -> dict[torch.Tensor, int]:
    """Put the weights on the timeline, and follow which block is at work. Returns the unit of each weight."""
    timeline = recorder.timeline
    units: dict[torch.Tensor, int] = {}
    for unit, block in enumerate(_blocks(job.model), start=1):
        units.update(dict.fromkeys([*block.parameters(), *block.buffers()], unit))
        if plan.sharded:
            _follow(block, unit, timeline)
    for module in (*job.companions, job.model):
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            number = recorder.number(tensor, WEIGHTS)
            timeline.sizes[number] = adapters.stored_bytes(name, tensor, plan)
            if module is job.model:
                timeline.units[number] = units.get(tensor, ROOT_UNIT)
    for parameter in job.trained():
        timeline.trained_elements += parameter.numel()
        timeline.trained_bytes += parameter.nbytes
        if plan.workload.ema:
            timeline.allocate(parameter.nbytes, EMA)
    return units


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)


def _follow(block: nn.Module, unit: int, timeline: Timeline) -> None:
    def entering(*_: Any) -> None:
        if timeline.phases[-1][1] == "forward":
            timeline.visit(unit)

    def leaving(_block: nn.Module, _inputs: Any, outputs: Any) -> None:
        if timeline.phases[-1][1] == "forward":
            timeline.visit(ROOT_UNIT)
            output = outputs[-1] if isinstance(outputs, tuple) and outputs[0] is None else outputs
            output = output[0] if isinstance(output, tuple) else output
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.register_hook(lambda _: timeline.visit(unit))

    block.register_forward_pre_hook(entering)
    block.register_forward_hook(leaving)


def _finish_update(job: ModelJob, plan: Plan, recorder: Recorder, first: bool) -> None:
    timeline = recorder.timeline
    for value in tree_leaves([list(optimizer.state.values()) for optimizer in job.optimizers or ()]):
        if isinstance(value, torch.Tensor) and value.is_meta:
            timeline.kinds[recorder.number(value)] = OPTIMIZER_STATE
    if job.optimizers is None and plan.workload.optimizer not in TORCH_OPTIMIZERS:
        tables = {layer.weight for layer in job.model.modules() if isinstance(layer, nn.Embedding)}
        table = max(tables, key=len, default=None)
        trained = [weight for weight in job.trained() if weight.ndim and len(weight)]
        matrices = [optimizers.Matrix(len(it), it.numel() // len(it), it.element_size(), it is table) for it in trained]
        if first:
            optimizers.create_state(timeline, plan, matrices)
        optimizers.update(timeline, plan.workload, matrices)
    step = set(timeline.events[timeline.phases[-1][0] :])
    for event in step:
        if event > 0 and -event not in step:
            timeline.kinds[event] = OPTIMIZER_STATE


def _explain(error: BaseException, plan: Plan) -> str:
    if isinstance(error, CumulusError) and not isinstance(error, UntraceableError):
        return str(error)
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    where = f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    reason = str(error) if isinstance(error, CumulusError) else f"{type(error).__name__}: {str(error)[:300]}"
    rehearse = f"size your script with {plan.rehearsal_command}."
    fix = f" You can {rehearse}" if plan.model.is_factory else f" Check its config, or {rehearse}"
    return f"{plan.model.name} cannot be traced{where}. {' '.join(reason.split()).rstrip('.')}.{fix}"


def _user_files() -> list[str]:
    """The modules that a factory brought in from outside the installed packages."""
    installed = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        str(Path(__file__).parents[1]),
    )
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    return [
        file for file in files if isinstance(file, str) and Path(file).is_absolute() and not file.startswith(installed)
    ]


def main() -> None:
    requests = json.load(sys.stdin)
    warnings.simplefilter("ignore")
    kernels.install()
    for request in requests:
        model = KINDS[request["kind"]](**request["model"])
        plan = Plan(Workload.from_dict(request["workload"]), model)
        try:
            cache.save(Path(request["path"]), trace(plan), _user_files() if model.is_factory else [])
        except (Exception, SystemExit) as error:  # Whatever the model's code does, the user gets one message.
            Path(request["error_path"]).write_text(_explain(error, plan))

"""What starts the ranks: Accelerate, with its file and its flags, or torchrun."""

import os
import re
from pathlib import Path

from cumulus.errors import InputError
from cumulus_predictor.recipes.deepspeed import read_deepspeed, read_stage
from cumulus_predictor.recipes.draft import RecipeDraft
from cumulus_predictor.recipes.fsdp import read_fsdp
from cumulus_predictor.recipes.gaps import EITHER
from cumulus_predictor.recipes.keys import KeyEntry, Keys

HARMLESS = """
    compute_environment debug downcast_bf16 enable_cpu_affinity gpu_ids machine_rank main_process_*
    main_training_function num_machines rdzv_* same_network tpu_* multi_gpu quiet num_cpu_threads_per_process standalone
    node_rank master_* max_restarts monitor_interval tee
"""
_HARMLESS_IN_DEEPSPEED = """
    deepspeed_multinode_launcher deepspeed_hostfile gradient_accumulation_steps gradient_clipping zero3_* *_nvme_path
"""
# TRL ships files by these names. Each gives bf16, and all but the first start eight processes.
_OF_TRL = re.compile(r"single_gpu|multi_gpu|fsdp[12]|zero[123]")
_TRLS_PROCESSES = 8


def read_launcher(draft: RecipeDraft, flags: Keys, *, is_accelerate: bool) -> None:
    """The launcher's choices. The tool's own are read afterwards, and replace them."""
    file = flags["accelerate_config config_file"]
    if not file and is_accelerate and draft.runs_here and (default := _default_file()).is_file():
        file = KeyEntry("Accelerate's default file", str(default))
    if file.name == "accelerate_config" and _OF_TRL.fullmatch(file.word()) and not draft.find(file.value):
        _read_name(draft, file)
    elif file:
        _read_file(draft, draft.open(file))
    _read_shared(draft, flags)
    each, nodes = flags["nproc_per_node"], flags["nnodes"]
    if each.word().isdigit() and nodes.word("1").isdigit():
        draft.set("gpu_count", each.count(1) * nodes.count(1), each)


def read_flags(draft: RecipeDraft, flags: Keys, *, is_accelerate: bool) -> None:
    """For a tool that keeps the launcher's flags apart from its own keys."""
    read_launcher(draft, flags, is_accelerate=is_accelerate)
    draft.leave_out_rest(flags, HARMLESS, {})


def _default_file() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_HOME", cache), "accelerate", "default_config.yaml").expanduser()


def _read_name(draft: RecipeDraft, entry: KeyEntry) -> None:
    name = entry.word()
    draft.set("autocast_dtype", "bf16", entry)
    draft.set("gpu_count", 1 if name == "single_gpu" else _TRLS_PROCESSES, entry)
    if name.startswith("fsdp"):
        read_fsdp(draft, entry, Keys({}, entry.origin), name[-1])
    elif name.startswith("zero"):
        draft.shard(name, entry)


def _read_file(draft: RecipeDraft, keys: Keys) -> None:
    kind, fsdp, deepspeed = keys["distributed_type"], keys["fsdp_config"], keys["deepspeed_config"]
    if not kind:
        fix = "Give the file that `accelerate config` wrote."
        raise InputError("file", str(draft.files[-1]), "has no distributed_type", fix)
    _read_shared(draft, keys)
    if not kind.is_on:  # One process is started, whatever num_processes says.
        draft.set("gpu_count", 1, kind)
    elif kind.choice("multi_gpu fsdp deepspeed megatron_lm", "") == "fsdp":
        read_fsdp(draft, kind, Keys.from_entry(fsdp), "1")
    elif kind.word() == "deepspeed":
        _read_deepspeed(draft, Keys.from_entry(deepspeed))
    elif kind.word() == "megatron_lm":
        draft.leave_out(kind, EITHER)
    if (backend := Keys.from_entry(keys["dynamo_config"])["dynamo_backend"]).is_on:
        draft.leave_out(backend, EITHER)
    draft.leave_out_rest(keys, HARMLESS, {EITHER: "parallelism_config fp8_config dynamo_backend"})


def _read_shared(draft: RecipeDraft, keys: Keys) -> None:
    """What is both a key and a flag."""
    draft.copy("gpu_count", keys["num_processes"])
    if (precision := keys["mixed_precision"]).word() == "fp8":
        draft.leave_out(precision, EITHER)
    elif precision:
        draft.set("autocast_dtype", precision.value if precision.is_on else "none", precision)


def _read_deepspeed(draft: RecipeDraft, keys: Keys) -> None:
    if file := keys["deepspeed_config_file"]:
        read_deepspeed(draft, file)
    else:
        read_stage(draft, keys["zero_stage"], keys["offload_optimizer_device"], keys["offload_param_device"], "2")
    draft.leave_out_rest(keys, _HARMLESS_IN_DEEPSPEED, {})


def read_sharding(draft: RecipeDraft, keys: Keys) -> None:
    """The Trainer's own keys for it."""
    fsdp, settings = keys["fsdp"], keys["fsdp_config"]
    if fsdp.is_on:
        read_fsdp(
            draft,
            fsdp,
            draft.open(settings),
            "1" if draft.values.get("transformers_version", "").startswith("4.") else "2",
        )
    if (deepspeed := keys["deepspeed"]).is_on:
        read_deepspeed(draft, deepspeed)

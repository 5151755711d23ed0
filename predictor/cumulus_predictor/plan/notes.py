"""What a user should know about a plan, above all where only a rehearsal can give the answer."""

from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.workload import Workload

WHOLE_LOGITS = "This counts whole logits. TRL 1.20 makes them a tile at a time: for that, set loss to tiled."


def rehearsal_command(workload: Workload) -> str:
    count = workload.gpu_count
    gpu = f" --gpu {workload.gpu.replace(' ', '-')}" if workload.gpu else ""
    launch = f" --gpu-count {count} -- torchrun --nproc-per-node {count}" if count > 1 else " -- python"
    return f"`cumulus rehearse{gpu}{launch} train.py`"


def caveats(workload: Workload, model: Model) -> list[str]:
    notes, rehearse = [], f"To size your script as it is, run {rehearsal_command(workload)}."
    if workload.torch_compile:
        notes.append(f"Only a rehearsal knows what torch.compile keeps, so this is the uncompiled job. {rehearse}")
    if model.uncounted:
        notes.append(f"These parts of the pipeline are not counted: {', '.join(model.uncounted)}. {rehearse}")
    if workload.objective == "dpo" and workload.loss == "standard":
        notes.append(WHOLE_LOGITS)
    is_copied = workload.mode == "inference" and workload.gpu_count > 1 and workload.sharding == "none"
    if is_copied and workload.head == "causal-lm":
        notes.append("Each GPU holds the whole model. To split it over the GPUs, as vLLM does, set mode to serving.")
    if workload.mode == "serving":
        flags = f"--tensor-parallel-size {workload.gpu_count} --max-model-len {workload.sequence_length}"
        notes.append(
            f"This is what `vllm serve {flags}` needs to hold {workload.batch_size} such request(s) at once. "
            "It takes the rest of each GPU for more cache, unless --gpu-memory-utilization stops it."
        )
    return notes

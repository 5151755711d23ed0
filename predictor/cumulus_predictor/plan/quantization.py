"""Whether a job's weights are packed on the GPU: its setting, its checkpoint and its card all have a say."""

from cumulus_predictor.catalogue.gpus import GpuModel
from cumulus_predictor.kinds.model import Model
from cumulus_predictor.kinds.packing import PACKINGS, Packing, read_packing
from cumulus_predictor.kinds.workload import Workload

# Below these, transformers unpacks a checkpoint as it loads. vLLM has kernels for older cards.
_OLDEST_CARDS = {"fp8": (8, 9), "mxfp4": (7, 5)}


def packing_of(given: Workload, model: Model, gpu: GpuModel | None) -> tuple[Packing | None, list[str]]:
    """With the notes that explain it."""
    config = model.config_value("quantization_config")
    stored = read_packing(config) if config else None
    packing, notes = stored, []
    if given.quantization != "none" and not (stored and stored.name == given.quantization):
        packing = PACKINGS[given.quantization]
        if config:
            notes.append(f"The checkpoint is quantised already, but it is counted as {packing.name}, as you asked.")
    elif config and not stored:
        method = config.get("quant_method")
        notes.append(f"This quantization_config ({method}) is not understood, so the weights are counted unpacked.")
    if packing is None or packing.name not in _OLDEST_CARDS or given.mode == "serving":
        return packing, notes
    name, oldest = packing.name, _OLDEST_CARDS[packing.name]
    if given.mode == "training" and (name == "mxfp4" or not given.lora_rank):
        return None, [*notes, f"Weights in {name} must be unpacked for this training, and are counted so."]
    rule = f"Transformers unpacks {name} weights on a GPU below compute capability {oldest[0]}.{oldest[1]}"
    if gpu and gpu.capability < oldest:
        return None, [*notes, f"{rule}, so they are counted unpacked."]
    without = ", or without its kernels package" if name == "mxfp4" else ""
    return packing, [*notes, f"{rule}{without}. They are counted packed."] if without or not gpu else notes

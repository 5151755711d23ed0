"""Reserves what the same recipe needs on SDXL, to show how a diffusion job is described."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(
    script=here / "train.py",
    requirements=["diffusers", "peft"],
    workload_type="finetuning",
    model_architecture={"architecture_type": "diffusion", "base_model": "sdxl", "lora_rank": 4},
    training_config={
        "peft": True,
        "batch_size": 1,
        "image_size": 512,
        "precision": "bf16",
        "gradient_checkpointing": True,
    },
)
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("status:", status.value)

"""Describes the model, so that the job gets a share of a GPU and not a whole one."""

from pathlib import Path

from cumulus import CumulusClient

here = Path(__file__).parent
client = CumulusClient()
job = client.submit(
    script=here / "train.py",
    requirements=["transformers"],
    workload_type="finetuning",
    env={"LEARNING_RATE": "1e-4"},
    memory_request="4Gi",
    memory_limit="12Gi",
    model_architecture={"base_model": "bert-base", "head": "classification"},
    training_config={"batch_size": 4, "sequence_length": 32, "precision": "fp32"},
)
print("submitted", job.job_id, flush=True)
status = client.wait_for_completion(job.job_id)
print(client.get_results(job.job_id))
print("model:", client.get_results(job.job_id, file="classifier"))
print("status:", status.value)

"""The transformers callback and hand-written loops on GPUs."""

import pytest

from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.events import read_profiles
from gpu import assert_only_measurements_are_history

pytestmark = pytest.mark.cuda

OPTIONS = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
ON_GPU = {"use_cpu": False, "max_steps": 4, "optim": "adamw_torch"}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": ["GPT2Block"]}}
AUTO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}
ZERO = {**AUTO, "zero_optimization": {"stage": 2, "allgather_bucket_size": 1000, "reduce_bucket_size": 1000}}


def test_the_trainer_resumes_exactly_and_is_profiled(trainer, home):
    trainer.check_exact({"args": ON_GPU}, ["step 1"], CUDA_VISIBLE_DEVICES=0, **OPTIONS)
    profiles = [profile for events in home.runs.glob("*/events") for profile in read_profiles(RunFolder(events.parent))]
    (whole,) = [profile for profile in profiles if profile.complete]
    assert (whole.workload["trainer"], whole.workload["batch_size"]) == ("transformers", 2)
    assert whole.allocated_bytes > 0
    assert_only_measurements_are_history(profiles)


@pytest.mark.parametrize("sharding", [FSDP, {"deepspeed": ZERO}], ids=["FSDP", "DeepSpeed"])
def test_a_sharded_trainer_resumes_exactly(trainer, two_gpus, sharding):
    trainer.check_exact({"ranks": 2, "rows": 20, "args": ON_GPU | sharding}, ["step 2"], **OPTIONS)


def test_a_loop_resumes_exactly(loop, two_gpus):
    loop.check_exact({"ranks": 2, "device": "cuda"}, ["batch 1 1"], **OPTIONS)

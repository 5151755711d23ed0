"""real_jobs.py FILE: trains each workload of a JSON list with the real libraries, and prints its allocated bytes.

Each runs in a process of its own, forked after the imports, since those take longer than the training.
"""

import json
import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning
import peft
import tokenizers
import torch
import transformers
from torch.distributed import fsdp
from transformers import Trainer, TrainingArguments
from transformers.initialization import no_init_weights

STEPS = 3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
HEADS = {
    "causal-lm": transformers.AutoModelForCausalLM,
    "masked-lm": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}


class Job(dict):
    __getattr__ = dict.get


def denoiser(config):
    import diffusers  # It starts CUDA, after which no process can be forked.

    class Denoiser(diffusers.UNet2DConditionModel):
        """With the arguments and the outputs of a language model, so that the same loops train it."""

        def forward(self, input_ids, labels):
            options, side = {"device": "cuda", "dtype": self.dtype}, self.config.sample_size
            latents = torch.randn(len(input_ids), 4, side, side, **options)
            text = torch.randn(*input_ids.shape, self.config.cross_attention_dim, **options)
            noise = super().forward(latents, input_ids[:, 0], text).sample
            return SimpleNamespace(loss=torch.nn.functional.mse_loss(noise.float(), latents.float()))

    return Denoiser.from_config(config)


def build(job):
    with no_init_weights():
        if "model_type" not in job.config:
            return denoiser(job.config).to(DTYPES[job.weights_dtype])
        model = HEADS[job.head].from_config(transformers.AutoConfig.for_model(**job.config))
    model.tie_weights()
    return model.to(DTYPES[job.weights_dtype]).train()


def adapted(job):
    model = build(job)
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    if job.liger or job.loss == "fused":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model, **dict.fromkeys(("rope", "rms_norm", "swiglu"), bool(job.liger)))
    if not job.lora_rank:
        return model
    targets = "all-linear" if job.lora_targets == ["all-linear"] else job.lora_targets
    adapters = peft.LoraConfig(r=job.lora_rank, target_modules=targets, modules_to_save=job.modules_to_save)
    return peft.get_peft_model(model, adapters, autocast_adapter_dtype=job.adapter_dtype == "fp32")


def blocks(model):
    return [block for stack in model.modules() if isinstance(stack, torch.nn.ModuleList) for block in stack]


def samples(job):
    tokens = torch.randint(5, 1000, (STEPS * job.batch_size * job.gradient_accumulation * job.gpu_count, 1))
    return [{"input_ids": ids, "labels": ids} for ids in tokens.repeat(1, job.sequence_length)]


def adamw(job, model):
    return torch.optim.AdamW(model.parameters(), **{job.optimizer_implementation: True})


def plain(job):
    model, mixed = adapted(job), job.autocast_dtype == "bf16"
    if job.gpu_count > 1:
        torch.distributed.init_process_group("nccl")
    if job.sharding == "fsdp":
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(block) for block in blocks(model)}),
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16) if mixed else None,
            cpu_offload=fsdp.CPUOffload(job.offload == "parameters"),
            device_id=0,
            use_orig_params=True,
        )
    elif job.sharding == "fsdp2":
        options = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16 if mixed else None)}
        options |= {"offload_policy": fsdp.CPUOffloadPolicy(False)} if job.offload == "parameters" else {}
        for module in (*blocks(model), model):
            fsdp.fully_shard(module, **options)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model.cuda()) if job.sharding == "ddp" else model.cuda()
    optimizer = adamw(job, model)
    tokens = torch.randint(5, 1000, (job.batch_size, job.sequence_length), device="cuda")
    for _ in range(STEPS):
        for _ in range(job.gradient_accumulation):
            with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
                outputs = model(input_ids=tokens, labels=tokens)
            outputs.loss.backward()
            del outputs
        optimizer.step()
        optimizer.zero_grad()


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model = job, adapted(job)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return adamw(self.job, self)


def by_lightning(job):
    module, strategy = Module(job), job.sharding or "auto"
    if job.sharding == "fsdp":
        policy = {type(block) for block in blocks(module)}
        strategy = lightning.pytorch.strategies.FSDPStrategy(auto_wrap_policy=policy)
    trainer = lightning.Trainer(
        devices=job.gpu_count,
        strategy=strategy,
        precision="bf16-mixed" if job.autocast_dtype == "bf16" else f"{job.weights_dtype.removeprefix('fp')}-true",
        accumulate_grad_batches=job.gradient_accumulation,
        max_steps=STEPS,
        barebones=True,
    )
    trainer.fit(module, torch.utils.data.DataLoader(samples(job), job.batch_size))


def arguments(job):
    options = {
        "output_dir": "out",
        "per_device_train_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.gradient_accumulation,
        "gradient_checkpointing": bool(job.gradient_checkpointing),
        "optim": "adamw_torch_fused" if job.optimizer_implementation == "fused" else "adamw_torch",
        "bf16": job.autocast_dtype == "bf16",
        "max_steps": STEPS,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if job.sharding in ("fsdp", "fsdp2"):
        first = {"version": 1, "backward_prefetch": "backward_pre", "use_orig_params": not job.lora_rank}
        config = {"cpu_offload": job.offload == "parameters", **(first if job.sharding == "fsdp" else {})}
        options |= {"fsdp": True, "fsdp_config": config}
    elif job.sharding and job.sharding.startswith("zero"):
        zero = {"stage": int(job.sharding[-1]), "reduce_bucket_size": job.zero_bucket_size or 500_000_000}
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        options["deepspeed"] = {
            "zero_optimization": zero,
            "bf16": {"enabled": "auto"},
            **dict.fromkeys(automatic, "auto"),
        }
    return options


def by_transformers(job):
    Trainer(adapted(job), TrainingArguments(**arguments(job)), train_dataset=samples(job)).train()


def by_trl(job):
    import datasets
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1, "word": 5}, "word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    text = "word " * job.sequence_length
    if job.objective == "dpo":
        reference = None if job.lora_rank else build(job)
        kind, config = partial(trl.DPOTrainer, ref_model=reference), trl.DPOConfig
        row = {"prompt": "word ", "chosen": text, "rejected": text}
    else:
        kind, config, row = trl.SFTTrainer, trl.SFTConfig, {"text": text}
    options = config(**arguments(job), max_length=job.sequence_length)
    rows = datasets.Dataset.from_list([row] * len(samples(job)))
    kind(adapted(job), args=options, train_dataset=rows, processing_class=tokenizer).train()


def run(number, job):
    if job.gpu_count > 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        os.environ.update(WORLD_SIZE=str(job.gpu_count), LOCAL_WORLD_SIZE=str(job.gpu_count))
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    trainers = {"plain": plain, "lightning": by_lightning, "transformers": by_transformers}
    (by_trl if job.loss == "tiled" else trainers[job.trainer])(job)
    print(f"\nallocated {number} {torch.cuda.max_memory_allocated()}", flush=True)


def main():
    for number, values in enumerate(json.loads(Path(sys.argv[1]).read_text())):
        job = Job({"gradient_accumulation": 1, "gpu_count": 1, **values})
        process = multiprocessing.get_context("fork").Process(target=run, args=(number, job))
        process.start()
        process.join()


if __name__ == "__main__":
    main()

"""What the keys of each tool's config, and the words of its command, mean."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from cumulus_predictor import estimate
from cumulus_predictor.recipes.invocation import parse
from cumulus_predictor.recipes.reading import read_command, read_file

AXOLOTL = {"base_model": "llama-3.2-1b", "flash_attention": True}
FACTORY = {"model_name_or_path": "llama-3.2-1b", "stage": "sft", "do_train": True}
TRL = {"model_name_or_path": "llama-3.2-1b"}
LORA = {"adapter": "lora", "lora_r": 8}
LIGER = ["axolotl.integrations.liger.LigerPlugin"]
LIGERS_LAYERS = ("liger_rope", "liger_rms_norm", "liger_glu_activation")
CUT = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
CPU = {"device": "cpu"}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def install_trl(monkeypatch, tmp_path):
    def install(version):
        saved(f"site/trl-{version}.dist-info/METADATA", {"Name": "trl", "Version": version})
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


def saved(name, values):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values) if path.suffix == ".json" else yaml.safe_dump(values))
    return path


def zero(stage, **more):
    return {"deepspeed": {"zero_optimization": {"stage": stage, **more}}}


def read(values, options=None, **files):
    return read_file(saved("job.yaml", values), options or {}, **files)


def submitted(line, gpu_count=1, runs_here=True):
    return read_command(parse(shlex.split(line)), Path(), gpu_count=gpu_count, runs_here=runs_here)


def has(recipe, expected):
    """`expected` is such as "batch_size=2 lora_rank=None"."""
    wanted = dict(pair.split("=") for pair in expected.split())
    values = {name: getattr(recipe.workload, name) for name in wanted}
    assert {name: ",".join(it) if isinstance(it, tuple) else str(it) for name, it in values.items()} == wanted


def gaps(recipe):
    return [gap.key.partition(" in ")[0] for gap in recipe.gaps()]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (AXOLOTL, "batch_size=1 sequence_length=512 weights_dtype=bf16 gradient_checkpointing=False lora_rank=None"),
        (AXOLOTL, "optimizer_implementation=fused attention=flash trainer=transformers variable_length=True"),
        (AXOLOTL | {"fp16": True}, "weights_dtype=fp16 autocast_dtype=fp16"),
        (AXOLOTL | {"bf16": False}, "weights_dtype=fp32 autocast_dtype=None"),
        (AXOLOTL | {"batch_size": 32, "micro_batch_size": 4}, "batch_size=4 gradient_accumulation=8"),
        (AXOLOTL | {"sample_packing": True, "tensor_parallel_size": 1}, "variable_length=False"),
        (AXOLOTL | {"lora_r": 8}, "lora_rank=None"),
        (AXOLOTL | LORA | {"lora_target_linear": True, "lora_target_modules": ["q_proj"]}, "lora_targets=all-linear"),
        (AXOLOTL | LORA | {"load_in_8bit": True}, "quantization=int8 lora_dropout=False"),
        (AXOLOTL | LORA | {"adapter": "qlora", "load_in_4bit": True}, "quantization=nf4-dq kbit_upcast=False"),
        (AXOLOTL | {"optimizer": "adamw_bnb_8bit"}, "optimizer=adamw-8bit"),
        (AXOLOTL | {"liger_fused_linear_cross_entropy": True}, "loss=standard"),
        (AXOLOTL | {"liger_fused_linear_cross_entropy": True, "plugins": LIGER}, "loss=fused liger=False"),
        (AXOLOTL | {"plugins": [*LIGER, CUT]} | dict.fromkeys(LIGERS_LAYERS, True), "loss=fused liger=True"),
        (AXOLOTL | {"plugins": [CUT], "rl": "dpo"}, "objective=dpo loss=standard reference_model=None"),
        (AXOLOTL | {"rl": "orpo"}, "objective=dpo reference_model=cached"),
        (AXOLOTL | LORA | {"lora_modules_to_save": ["lm_head"]}, "modules_to_save=lm_head"),
        (
            AXOLOTL | {"fsdp_version": 1, "fsdp_config": {"fsdp_offload_params": True}},
            "sharding=fsdp offload=parameters",
        ),
        (
            AXOLOTL | zero(2, offload_optimizer=CPU, reduce_bucket_size=2e8),
            "offload=optimizer zero_bucket_size=200000000",
        ),
        (AXOLOTL | zero(3, offload_optimizer=CPU, offload_param=CPU), "sharding=zero3 offload=parameters"),
        (AXOLOTL | zero(3, offload_optimizer={"device": "none"}), "offload=none"),
        (AXOLOTL | zero(3, reduce_bucket_size="auto"), f"zero_bucket_size={2048**2}"),
        (FACTORY | {"stage": "dpo", "per_device_train_batch_size": 2}, "objective=dpo batch_size=2"),
        (FACTORY | {"enable_liger_kernel": True}, "liger=True"),
        (TRL | {"beta": 0.1, "precompute_ref_log_probs": True}, "objective=dpo reference_model=cached"),
        (TRL | {"loss_type": "hinge"}, "objective=dpo"),
        (TRL | {"loss_type": "dft"}, "objective=sft"),
        (TRL | {"accelerate_config": "fsdp1"}, "sharding=fsdp"),
        (AXOLOTL | {"fsdp_config": {"activation_checkpointing": True}}, "sharding=fsdp2 gradient_checkpointing=True"),
        (AXOLOTL | zero(1), "sharding=zero1"),
        (FACTORY, "batch_size=8 sequence_length=2048 weights_dtype=bf16 gradient_checkpointing=True"),
        (FACTORY, "lora_rank=8 lora_targets=all-linear autocast_dtype=None"),
        (
            FACTORY | {"lora_target": "q_proj, v_proj", "flash_attn": "fa2"},
            "lora_targets=q_proj,v_proj attention=flash",
        ),
        (FACTORY | {"finetuning_type": "full", "bf16": True}, "weights_dtype=fp32 autocast_dtype=bf16 lora_rank=None"),
        (FACTORY | {"finetuning_type": "full", "pure_bf16": True}, "weights_dtype=bf16"),
        (FACTORY | {"quantization_bit": 4, "double_quantization": False}, "quantization=nf4"),
        (FACTORY | {"stage": "pt"}, "variable_length=False"),
        (FACTORY | {"disable_gradient_checkpointing": True}, "gradient_checkpointing=False"),
        (TRL, "batch_size=8 sequence_length=1024 weights_dtype=fp32 autocast_dtype=bf16 gradient_checkpointing=True"),
        (TRL | {"dtype": "auto", "fp16": True}, "weights_dtype=bf16 autocast_dtype=fp16"),
        (TRL | {"dtype": "float32", "model_init_kwargs": {"dtype": "bfloat16"}}, "weights_dtype=bf16"),
        (TRL | {"bf16": False, "lora_r": 4}, "autocast_dtype=None lora_rank=None"),
        (TRL | {"use_peft": True, "load_in_4bit": True}, "lora_rank=16 lora_dropout=True quantization=nf4"),
        (TRL | {"torch_dtype": "float16", "max_seq_length": 256}, "weights_dtype=fp16 sequence_length=256"),
        (TRL | {"optim": "adamw_torch"}, "optimizer_implementation=foreach"),
        (TRL | {"accelerate_config": "zero2"}, "sharding=zero2 gpu_count=8"),
        (TRL | {"accelerate_config": "zero2", "num_processes": 2}, "gpu_count=2"),
    ],
)
def test_keys_and_defaults_mean_what_they_do_to_the_tool(values, expected):
    has(recipe := read(values), expected)
    assert gaps(recipe) == []


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (AXOLOTL | {"sequence_length": 4096}, "sequence_length"),
        (AXOLOTL | {"optimizer": "muon"}, "optimizer"),
        (AXOLOTL | {"tensor_parallel_size": 2}, "tensor_parallel_size"),
        (AXOLOTL | {"gradient_checkpointing": "offload"}, "gradient_checkpointing"),
        (AXOLOTL | {"plugins": ["ours.Distiller"]}, "the plugin Distiller"),
        (AXOLOTL | LORA | {"load_in_4bit": True}, "load_in_4bit"),
        (AXOLOTL | LORA | {"lora_target_modules": r"layers\.\d+\.mlp"}, "lora_target_modules"),
        (AXOLOTL | {"fsdp_config": {"reshard_after_forward": False}}, "fsdp_config.reshard_after_forward"),
        (AXOLOTL | zero(3, offload_param=CPU), "deepspeed.zero_optimization.offload_param.device"),
        (AXOLOTL | zero(3, stage3_max_live_parameters=3e9), "deepspeed.zero_optimization.stage3_max_live_parameters"),
        (FACTORY | {"enable_liger_kernel": True, "model_name_or_path": "gpt2"}, "enable_liger_kernel"),
        (FACTORY | {"stage": "kto"}, "how kto differs from DPO"),
        (FACTORY | {"use_galore": True, "galore_rank": 4}, "use_galore"),
        (FACTORY | {"finetuning_type": "freeze"}, "finetuning_type"),
        (TRL | {"torch_compile": True}, "torch_compile"),
        (TRL | {"fsdp": "hybrid_shard auto_wrap"}, "fsdp"),
        (TRL | {"env": {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync", "OURS": "a"}}, "env.PYTORCH_ALLOC_CONF"),
    ],
)
def test_what_is_not_modelled_is_named(values, named):
    assert gaps(read(values)) == [named]


@pytest.mark.parametrize(
    ("before", "change", "grows"),
    [
        ({}, {"rl": "dpo"}, True),
        (LORA, {"lora_modules_to_save": ["embed_tokens"]}, True),
        ({}, {"plugins": [CUT]}, False),
        (zero(2), zero(2, offload_optimizer=CPU), False),
        ({}, {"fsdp_config": {"offload_params": True}}, False),
    ],
)
def test_a_key_that_is_not_called_unmodelled_moves_the_estimate(before, change, grows):
    small = AXOLOTL | {"base_model": "smollm2-135m", "sequence_len": 2048, "gradient_checkpointing": True} | before
    old, new = (estimate(read(values, {"gpu_count": 2}).workload).allocated_bytes for values in (small, small | change))
    assert new > 1.1 * old if grows else new < 0.9 * old


def test_evaluation_in_larger_batches_gets_room_for_its_logits():
    recipe = read(TRL | {"per_device_train_batch_size": 2, "max_length": 100, "eval_strategy": "steps"})
    assert [gap.allowance_bytes for gap in recipe.gaps()] == [(8 - 2) * 100 * 128_256 * 10]
    assert gaps(read(TRL | {"per_device_train_batch_size": 2, "eval_strategy": "no"})) == []


def test_accelerates_file_and_the_deepspeed_file_that_it_names():
    saved("ds.json", {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}, "fp16": {"enabled": "auto"}})
    launch = {"distributed_type": "DEEPSPEED", "num_processes": 4, "mixed_precision": "bf16"}
    saved("launch.yaml", launch | {"deepspeed_config": {"deepspeed_config_file": "ds.json"}})
    recipe = read(FACTORY, accelerate="launch.yaml")
    has(recipe, "sharding=zero3 gpu_count=4 autocast_dtype=bf16")
    assert list(map(str, recipe.files)) == ["job.yaml", "launch.yaml", "ds.json"]
    assert gaps(recipe) == ["zero_optimization.zero_hpz_partition_size"]


def test_accelerate_starts_one_process_unless_it_distributes():
    Path("launch.yaml").write_text("distributed_type: NO\nnum_processes: 8\n")
    has(read(TRL, accelerate="launch.yaml"), "gpu_count=1")


def test_a_named_file_is_found_beside_the_config_and_a_flag_replaces_it():
    for stage in (1, 2):
        saved(f"configs/zero{stage}.json", {"zero_optimization": {"stage": stage}})
    config = saved("configs/job.yaml", AXOLOTL | {"deepspeed": "zero1.json"})
    has(recipe := read_file(config, {}), "sharding=zero1")
    assert "over how many GPUs" in recipe.notes[0]
    has(recipe := read_file(config, {"gpu_count": 2}, deepspeed="configs/zero2.json"), "sharding=zero2 gpu_count=2")
    assert recipe.rehearsal.endswith("--gpu-count 2 -- axolotl train configs/job.yaml --deepspeed configs/zero2.json")


@pytest.mark.parametrize(
    ("line", "runs_here", "sharding"),
    [
        ("axolotl train a.yml", True, "zero2"),
        ("axolotl train a.yml", False, None),
        ("axolotl train a.yml --launcher torchrun", True, None),
        ("trl sft --model_name_or_path gpt2", True, "zero2"),
        ("trl sft --model_name_or_path gpt2 --nproc_per_node 2", True, None),
        ("llamafactory-cli train --model_name_or_path gpt2", True, None),
    ],
)
def test_accelerates_default_file_counts_where_accelerate_launches(line, runs_here, sharding):
    saved("a.yml", AXOLOTL)
    saved("hf/accelerate/default_config.yaml", {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2}})
    assert submitted(line, 2, runs_here).workload.sharding == sharding


def test_trls_newer_savings_count_only_where_it_is_installed(install_trl):
    qlora = TRL | {"use_peft": True, "load_in_4bit": True}
    has(read(qlora), "loss=standard kbit_upcast=None adapter_dtype=None torch_version=None")
    install_trl("1.20.0")
    has(recipe := read(qlora), "loss=tiled kbit_upcast=False adapter_dtype=bf16")
    assert recipe.workload.torch_version
    has(submitted("trl sft --config job.yaml", runs_here=False), "loss=standard")


def test_an_old_trl_is_not_trusted_to_have_todays_defaults(install_trl):
    install_trl("0.15.2")
    assert gaps(read(TRL)) == ["the other defaults of TRL 0.15.2"]


def test_a_mirror_that_cannot_be_reached_is_taken_from_the_catalogue_and_said_to_be():
    recipe = read(AXOLOTL | {"base_model": "ours/Llama-3.2-3B-Instruct"})
    has(recipe, "model=llama-3.2-3b")
    assert "ours/Llama-3.2-3B-Instruct could not be read" in recipe.notes[0]


@pytest.mark.parametrize(
    ("values", "line"),
    [
        (TRL, "trl sft --max_length=64 --config c.yaml --per_device_train_batch_size 3 --use_peft --lora_r 4"),
        (FACTORY, "/opt/bin/llamafactory-cli train c.yaml cutoff_len=64 per_device_train_batch_size=3 lora_rank=4"),
        (AXOLOTL | LORA, "axolotl train --sequence-len 64 c.yaml --micro-batch-size=3 --lora-r 4 -- --quiet"),
        (
            AXOLOTL | LORA,
            "accelerate launch -m axolotl.cli.train c.yaml --sequence_len 64 --micro_batch_size 3 --lora_r 4",
        ),
    ],
)
def test_a_commands_flags_replace_its_config(values, line):
    saved("c.yaml", values)
    has(recipe := submitted(line), "sequence_length=64 batch_size=3 lora_rank=4")
    assert gaps(recipe) == []


@pytest.mark.parametrize(
    "line", ["python train.py --config c.yaml", "trl env", "axolotl preprocess c.yaml", "llamafactory-cli chat c.yaml"]
)
def test_other_commands_are_left_alone(line):
    assert parse(line.split()) is None


@pytest.mark.parametrize(("ranks", "gpus"), [(2, 4), (4, 2)])
def test_a_job_is_sharded_over_no_more_than_it_has_or_starts(ranks, gpus):
    recipe = submitted(f"trl sft --model_name_or_path gpt2 --accelerate_config zero3 --num_processes {ranks}", gpus)
    has(recipe, "gpu_count=2")
    assert f"starts {ranks}" in recipe.notes[-1]


def test_the_least_that_a_job_needs_leaves_out_what_it_may_not_hold():
    small = AXOLOTL | {"base_model": "smollm2-135m", "sample_packing": True}
    recipes = [read(small | more) for more in ({}, {"sample_packing": False}, {"layer_offloading": True})]
    result = estimate(recipes[0].workload)
    packed, padded, offloaded = (recipe.least_bytes(result) for recipe in recipes)
    assert result.minimum_bytes == packed > padded > result.breakdown["weights"] + offloaded

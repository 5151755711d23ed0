import json
import subprocess
import sys

import pytest

from cumulus.errors import InputError
from cumulus.units import MIB
from cumulus_predictor import Workload, estimate, gpu_memory_bytes, workload_from_hints
from cumulus_predictor.catalogue.models import find_model
from cumulus_predictor.estimation import estimate_all

TINY = {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 100}


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("SDXL", "sdxl"),
        ("flux", "flux-dev"),
        ("Llama_3.1_8B", "llama-3.1-8b"),
        ("meta-llama/Llama-3.1-8B-Instruct", "llama-3.1-8b"),
    ],
)
def test_model_names_are_forgiving(name, found):
    assert find_model(name).name == found


@pytest.mark.parametrize(
    ("name", "mib"),
    [
        ("4090", 24564),
        ("a100_80gb", 81920),
        ("A100", 40960),
        ("NVIDIA H100 80GB HBM3", 81559),
        ("Tesla T4", 15360),
        ("H100-94GB", 95830),
        ("4060 Ti 16GB", 16380),
        ("NVIDIA GeForce RTX 4060 Ti", 8188),
        ("NVIDIA GH200 480GB", 97871),
        ("NVIDIA GH200 144G HBM3e", 146831),
        ("NVIDIA GB200", 189471),
        ("NVIDIA B300 SXM6 AC", 275040),
        ("NVIDIA GB300", 284208),
        ("NVIDIA GeForce RTX 5060 Ti", 8151),
        ("5060 Ti 16GB", 16311),
    ],
)
def test_gpu_names_are_forgiving(name, mib):
    assert gpu_memory_bytes(name) == mib * MIB


def test_a_workload_reads_values_as_people_type_them_and_survives_json():
    typed = {"batch_size": "1,024", "ema": "TRUE", "precision": "bf16-mixed", "lora_targets": "v_proj; q_proj"}
    workload = Workload.from_dict({**typed, "image_size": "480 x 720", "comment": "ignored"})
    assert workload == Workload(
        batch_size=1024,
        ema=True,
        weights_dtype="fp32",
        autocast_dtype="bf16",
        lora_targets=("q_proj", "v_proj"),
        image_size="480x720",
    )
    assert Workload.from_dict(json.loads(json.dumps(workload.to_dict()))) == workload


@pytest.mark.parametrize("name", ["gpt2", "sd15"])
def test_a_folder_gives_what_the_catalogue_gives(name, tmp_path):
    model = find_model(name)
    parts = (
        {"unet": model.config, "vae": model.vae, "text_encoder": model.text_encoders[0]}
        if model.kind == "diffusion"
        else {".": model.config}
    )
    for role, config in parts.items():
        (tmp_path / role).mkdir(exist_ok=True)
        (tmp_path / role / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert estimate(Workload(model=str(tmp_path))) == estimate(Workload(model=name))


def test_a_pipelines_parts_that_are_not_counted_are_named(tmp_path):
    index = {"unet": "UNet2DConditionModel", "controlnet": "ControlNetModel", "scheduler": "DDIMScheduler"}
    (tmp_path / "model_index.json").write_text(json.dumps({role: ["diffusers", name] for role, name in index.items()}))
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "config.json").write_text(json.dumps(find_model("sd15").config))
    assert estimate(Workload(model=str(tmp_path))).notes == (
        "These parts of the pipeline are not counted: controlnet. "
        "To size your script as it is, run `cumulus rehearse -- python train.py`.",
    )


@pytest.mark.parametrize(("theirs", "ours"), [("query value", "q_proj v_proj"), ("all", "all-linear")])
def test_other_libraries_names_for_lora_targets(theirs, ours):
    config = {"model_type": "vit", "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    first, second = (estimate(Workload(config=config, lora_rank=8, lora_targets=names)) for names in (theirs, ours))
    assert first == second


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "lama-3.1-8b"}, "Did you mean 'llama-3.1-8b'"),
        ({"model": "./no/such/folder"}, "does not exist"),
        ({}, "is missing.*base_model"),
        ({"model": "gpt2", "batch_size": 0}, "batch_size 0 is out of range"),
        ({"model": "gpt2", "sequence_length": "1.5"}, "not a positive whole number"),
        ({"model": "gpt2", "optimizer": "adamm"}, "Did you mean 'adam'"),
        ({"model": "gpt2", "quantization": "nf4"}, "nothing to train"),
        ({"model": "gpt2", "lora_rank": 8, "lora_targets": "c_atn"}, "Did you mean 'c_attn'"),
        ({"model": "sd15", "image_size": 4}, "less than one patch"),
        ({"model": "gpt2", "torch_version": "new"}, "is not a version"),
        ({"config": {**TINY, "n_layer": 10**9}}, "n_layer 1000000000 is out of range"),
        ({"config": {**TINY, "n_embd": "wide"}}, "n_embd 'wide'"),
        ({"config": {"_class_name": "FluxTransformer2DModel", "num_layers": 10**7}}, "out of range"),
    ],
)
def test_nonsense_is_refused_with_its_fix(values, message):
    with pytest.raises(InputError, match=message):
        estimate(Workload(**values))


@pytest.mark.parametrize("quick", [False, True])
def test_a_misspelt_target_beside_good_ones_gets_a_note(quick):
    workloads = [Workload(model="gpt2", lora_rank=8, lora_targets=names) for names in ("q_proj c_fc", "q_proj c_fcc")]
    good, misspelt = estimate_all(workloads, quick=quick)
    assert good.notes == ()
    assert misspelt.notes == ("No linear layer is named 'c_fcc', so LoRA is not counted there. Did you mean 'c_fc'?",)


@pytest.mark.parametrize("quick", [False, True])
def test_one_odd_config_costs_a_table_no_other_row(quick):
    odd = {"_class_name": "UNet2DConditionModel", "block_out_channels": [], "attention_head_dim": "x"}
    failure, result = estimate_all([Workload(config=odd), Workload(config=TINY)], quick=quick)
    assert "has a config that cannot be used" in str(failure)
    assert result.allocated_bytes > 0


@pytest.mark.parametrize("parameters", [100_000, 125_000_000, 7_000_000_000])
def test_a_parameter_count_alone_gives_a_model_of_that_size(parameters):
    result = estimate(workload_from_hints({"total_params": parameters}, {"precision": "fp32", "batch_size": 1}))
    assert result.breakdown["weights"] == pytest.approx(4 * parameters, rel=0.05, abs=200_000)
    assert "filled out" in result.notes[0]


def test_a_size_may_be_written_as_in_a_models_name():
    assert [Workload(parameters=text).parameters for text in ("7B", "1.5 b", "350M")] == [7e9, 1.5e9, 350e6]


@pytest.mark.parametrize(("name", "matters"), [("sd15", False), ("sdxl", True)])
def test_only_sdxl_runs_its_vae_in_fp32(name, matters):
    model = find_model(name)
    configs = [{"unet": model.config, "vae": model.vae | {"force_upcast": flag}} for flag in (False, True)]
    plain, upcast = estimate_all([Workload(config=it, weights_dtype="fp16", mode="inference") for it in configs])
    assert (upcast.breakdown["weights"] > plain.breakdown["weights"]) == matters


def test_hints_for_lora_and_guidance():
    lora = workload_from_hints(
        {"base_model": "mistral"}, {"peft": True, "precision": "bf16"}, workload_type="finetuning"
    )
    assert (lora.lora_rank, lora.weights_dtype, lora.mode) == (16, "bf16", "training")
    guided = workload_from_hints({"base_model": "sdxl"}, {"batch_size": 2, "cfg_scale": 7.5}, workload_type="inference")
    assert guided.batch_size == 4


@pytest.mark.parametrize(
    ("architecture", "training", "message"),
    [
        ({"num_layer": 3}, {}, "Did you mean 'num_layers'"),
        ({"batch_size": 3}, {}, "other dictionary"),
        ({"base_model": "sdxl", "architecture_type": "transformer"}, {}, "does not match"),
        ({"base_model": "gpt2"}, {"peft": False, "lora_rank": 8}, "contradicts"),
    ],
)
def test_bad_hints_are_refused(architecture, training, message):
    with pytest.raises(InputError, match=message):
        workload_from_hints(architecture, training)


def test_the_formula_loads_no_heavy_library():
    code = "import sys, cumulus_predictor as p; p.estimate(p.Workload(model='gpt2')); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "cumulus_predictor.formula" in loaded
    assert not {"torch", "xgboost", "pandas", "numpy", "sklearn"} & set(loaded)

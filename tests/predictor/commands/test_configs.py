"""`cumulus predict CONFIG`. What each key means is tested in tests/predictor/recipes."""

import codecs
from pathlib import Path

import pytest
import yaml

LORA = "base_model: small\nadapter: lora\nlora_r: 8\nmicro_batch_size: 4\nsequence_len: 1024\nsdp_attention: true\n"
AS_OPTIONS = (
    "small --lora-rank 8 -b 4 -s 1024 --weights-dtype bf16 --autocast-dtype bf16 --attention sdpa --variable-length "
    "--trainer transformers --optimizer-implementation fused"
)


@pytest.fixture(autouse=True)
def no_accelerate_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


def predicted(cumulus, text, *options):
    Path("job.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cumulus("predict job.yml", *options)


def test_a_config_gets_the_answer_of_the_same_options(cumulus):
    answer, same = predicted(cumulus, LORA, "--json").json, cumulus("predict --json", *AS_OPTIONS.split()).json
    assert (answer["breakdown"], answer["required_bytes"]) == (same["breakdown"], same["required_bytes"])
    assert answer["config"]["unmodelled"] == []


def test_the_text_says_where_each_value_came_from(cumulus):
    lines = [" ".join(line.split()) for line in predicted(cumulus, LORA, "-b", 2).out.splitlines()]
    assert "Read as a config of axolotl, from job.yml:" in lines
    assert "sequence_length=1024 sequence_len in job.yml" in lines
    assert "gradient_accumulation=1 the default of gradient_accumulation_steps" in lines
    assert "batch_size=2 an option" in lines


def test_a_key_that_is_not_modelled_is_named_and_widens_the_bound_in_the_advice_too(cumulus):
    plain, odd = (
        predicted(cumulus, text, "--gpu", "8Gi", "--json").json for text in (LORA, f"{LORA}peft_use_dora: true\n")
    )
    assert odd["device_bytes"] == plain["device_bytes"]
    assert odd["required_bytes"] == pytest.approx(plain["required_bytes"] + plain["device_bytes"] / 4)
    assert odd["largest_batch_size"]["fits"] < plain["largest_batch_size"]["fits"]
    shown = cumulus("predict job.yml --gpu 8Gi --no-advice").out
    for part in ("peft_use_dora in job.yml", "`cumulus rehearse -- axolotl train job.yml`", "may change that"):
        assert part in shown


@pytest.mark.parametrize("gpu", ["4Gi", "2Gi"])
@pytest.mark.parametrize(
    "text",
    [
        "base_model: small\nmicro_batch_size: 16\nsequence_len: 1024\n",
        "model_name_or_path: small\nfinetuning_type: full\ncutoff_len: 1024\nper_device_train_batch_size: 16\n",
        "model_name_or_path: small\nper_device_train_batch_size: 16\ngradient_checkpointing: false\n",
    ],
    ids=["axolotl", "LLaMA-Factory", "TRL"],
)
def test_a_remedy_names_keys_and_the_config_with_those_gets_its_figures(cumulus, text, gpu):
    remedies = predicted(cumulus, text, "--json", "--gpu", gpu).json["remedies"]
    assert remedies
    for remedy in remedies:
        edits = {key: value for change in remedy["changes"] for key, value in change["keys"].items()}
        rest = " ".join(change["options"] for change in remedy["changes"] if not change["keys"]).split()
        edited = yaml.safe_dump(yaml.safe_load(text) | edits)
        after = predicted(cumulus, edited, "--json", "--no-advice", "--gpu", gpu, *rest).json
        # LLaMA-Factory has no key that would load this model, which is stored in fp32, in 16 bits.
        assert edits or ("finetuning_type" in text and "--weights-dtype" in rest)
        assert (after["verdict"], after["required_bytes"]) == (remedy["verdict"], remedy["required_bytes"])


def test_a_remedy_names_the_option_where_one_hides_the_configs_key(cumulus):
    assert "micro_batch_size: " in predicted(cumulus, LORA.replace("size: 4", "size: 64"), "--gpu", "4Gi").out
    shown = predicted(cumulus, LORA, "--gpu", "4Gi", "-b", 64).out
    assert "--batch-size" in shown
    assert "micro_batch_size: " not in shown


def test_no_value_of_an_unknown_key_is_shown(cumulus):
    shown = predicted(cumulus, f"{LORA}our_password: swordfish\n").out
    assert "our_password" in shown
    assert "swordfish" not in shown


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + LORA.replace("\n", "\r\n").encode(),
        LORA.encode("utf-16"),
        f"---\n# Ours\n{LORA}deepspeed:\nfsdp:\nload_in_8bit: false\nwandb_project: x\n",
        LORA.replace("1024", "'1024'").replace("true", "True"),
    ],
    ids=["windows", "powershell", "blank keys", "quoted"],
)
def test_a_file_as_people_save_it_gives_the_clean_files_answer(cumulus, saved):
    assert predicted(cumulus, saved, "--json").json == predicted(cumulus, LORA, "--json").json


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LORA.replace("size: 4", "size: four"), "job.yml: micro_batch_size 'four' is not a positive whole number"),
        (f"{LORA}deepspeed: zero9.json\n", "deepspeed 'zero9.json' does not exist"),
        (f"{LORA}fsdp_config: [a]\n", "is not a set of settings"),
        (LORA.replace("lora_r: 8\n", ""), "Add lora_r"),
        (LORA.replace("adapter: lora", "adapter: qlora."), "Did you mean 'qlora'"),
        (f"{LORA}rl: grpo\n", "Only a rehearsal can size grpo (rl in job.yml). Run `cumulus rehearse -- axolotl train"),
        (f"{LORA}sweep: sizes.yml\n", "axolotl's own sweep"),
        ("distributed_type: FSDP\n", "after --accelerate-config"),
        ("- model: small\n", "after --from"),
        ("model_name_or_path: small\ntemplate: llama3\nexport_dir: out\n", "trains nothing"),
        ("model_name_or_path: small\nmax_length: null\n", "without a max_length"),
        ("", "is not one set of settings"),
    ],
)
def test_what_cannot_be_sized_gets_an_error(cumulus, text, message):
    result = predicted(cumulus, text)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_launchers_file_needs_a_config(cumulus):
    assert "go with a YAML config" in cumulus("predict small --deepspeed zero3.json").err

import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest

from cumulus_predictor import estimate, workload_from_hints
from cumulus_predictor.kinds.workload import Workload

JOB = "predict small --batch-size 16 --sequence-length 1,024 --precision bf16-mixed"


def size(size_bytes):
    return f"{size_bytes / 2**30:.6f}Gi"


def test_json_is_the_estimate_of_the_library(cumulus):
    answer = cumulus(JOB, "--json").json
    job = Workload(model="small", batch_size=16, sequence_length=1024, weights_dtype="fp32", autocast_dtype="bf16")
    assert answer.items() >= estimate(job).to_dict().items()


def test_every_field_of_a_workload_has_an_option(cumulus):
    shown = cumulus("predict --help").out
    names = {item.name.replace("_", "-") for item in fields(Workload)} - {"model", "config"}
    assert [name for name in names if f"--{name} " not in shown] == []


def test_lora_dropout_is_given_as_a_rate(cumulus):
    without, usual = (cumulus(JOB, "--json", "--lora-rank", 8, "--lora-dropout", rate).json for rate in (0, 0.05))
    assert without["allocated_bytes"] < usual["allocated_bytes"]


@pytest.mark.parametrize(
    ("precision", "rank", "weights"), [("bf16", 8, "bf16"), ("bf16", 0, "fp32"), ("bf16-mixed", 8, "fp32")]
)
def test_a_precision_means_the_same_as_a_flag_a_column_and_a_hint(cumulus, precision, rank, weights):
    Path("jobs.csv").write_text(f"model,lora_rank,precision,weights_dtype\nsmall,{rank},{precision},\n")
    Path("wide.csv").write_text(f"model,lora_rank,weights_dtype\nsmall,{rank},fp64\n")
    hinted = workload_from_hints({"base_model": "small", "lora_rank": rank}, {"precision": precision})
    answers = [
        cumulus("predict small --json --lora-rank", rank, "--precision", precision).json,
        *cumulus("predict --json --from jobs.csv").json,
        *cumulus("predict --json --from wide.csv --precision", precision).json,
        estimate(replace(hinted, late_zero_grad=False)).to_dict(),
    ]
    meant = estimate(Workload(model="small", lora_rank=rank, weights_dtype=weights, autocast_dtype="bf16"))
    assert {answer["allocated_bytes"] for answer in answers} == {meant.allocated_bytes}
    assert {"counted in fp32" in str(answer["notes"]) for answer in answers} == {weights == "fp32"}


def test_text_has_bars_the_range_assumptions_and_gpus(cumulus):
    shown = cumulus("predict llama-3.2-1b --batch-size 4").out
    assert any("weights" in line and "█" in line for line in shown.splitlines())
    for part in ("range", "sequence_length=2048", "Fits: ", "Too small: T4"):
        assert part in shown


def test_exit_status_tells_fit_from_no_fit_from_error(cumulus):
    answer = cumulus(JOB, "--json").json
    sizes = [answer["required_bytes"] * 1.01, answer["minimum_bytes"] * 1.01, answer["minimum_bytes"] * 0.99]
    results = [cumulus(JOB, "--json", "--no-advice", "--gpu", size(room)) for room in sizes]
    assert [(r.status, r.json["verdict"]) for r in results] == [(0, "fits"), (0, "tight"), (1, "too small")]
    assert cumulus(JOB, "--gpu", "abacus").status == 2


@pytest.mark.parametrize("gpu", ["8Gi", "8 GB", "8192MiB"])
def test_a_gpus_size_is_read_as_its_box_or_nvidia_smi_gives_it(cumulus, gpu):
    assert cumulus("predict small --json --no-advice --gpu", gpu).json["usable_bytes"] == 8 * 2**30


@pytest.mark.parametrize("gpu", ["6Gi", "t4", "h100"])
def test_the_largest_batch_is_the_last_that_gets_its_verdict(cumulus, gpu):
    largest = cumulus(JOB, "--json", "--gpu", gpu).json["largest_batch_size"]

    def verdict(batch_size):
        return cumulus(JOB, "--json", "--no-advice", "--gpu", gpu, "--batch-size", batch_size).json["verdict"]

    assert verdict(largest["fits"]) == "fits" != verdict(largest["fits"] + 1)
    assert verdict(largest["tight"]) != "too small" == verdict(largest["tight"] + 1)


@pytest.mark.parametrize("gpu", ["8Gi", "3Gi", "1.5Gi"])
def test_each_remedy_does_what_it_says_and_needs_all_its_changes(cumulus, gpu):
    def answer(changes):
        options = " ".join(change["options"] for change in changes)
        return cumulus(f"{JOB} {options} --json --no-advice --gpu {gpu}").json

    before = cumulus(JOB, "--json", "--gpu", gpu).json
    assert before["remedies"]
    for remedy in before["remedies"]:
        changes, after = remedy["changes"], answer(remedy["changes"])
        assert after["verdict"] == remedy["verdict"] != "too small"
        for change in changes:
            without = answer([other for other in changes if other is not change])
            assert without["verdict"] not in ("fits", remedy["verdict"])
            assert without["allocated_bytes"] - after["allocated_bytes"] == pytest.approx(change["saving_bytes"], 0.02)


def test_remedies_leave_the_results_alone_while_they_can(cumulus):
    shown = cumulus(JOB, "--gpu", "4Gi").out
    assert "saves" in shown
    assert "LoRA" not in shown
    assert "No usual change" in cumulus(JOB, "--gpu", "0.2Gi").out


def test_a_change_that_the_model_refuses_hides_no_remedy(cumulus):
    # The targets are idle until the remedies try LoRA, which then fails, and quantisation with it.
    (*_, remedy) = cumulus(JOB, "--json", "--gpu", "4Gi", "--lora-targets", "no_such_layer").json["remedies"]
    assert remedy["verdict"] == "fits"
    assert not any("lora_rank" in change["workload"] for change in remedy["changes"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Nothing to predict"),
        ("small --from jobs.csv", "Give one of them"),
        ("lama-3.1-8b", "Did you mean 'llama-3.1-8b'"),
        ("small --batch-size -3", "batch_size '-3'"),
        ("small --sequence-length 99999999999999", "out of range"),
        ("small --precision fp12", "precision 'fp12'"),
        ("small --gpu 99999999GB", "is not the size of a GPU"),
        ("--trace model.py", "FILE.py:FACTORY"),
    ],
)
def test_nonsense_is_refused(cumulus, line, message):
    result = cumulus(f"predict {line}")
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_users_own_module_is_traced(cumulus):
    Path("model.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Linear(8192, 8192, bias=False), torch.zeros(4, 8192)\n"
    )
    answer = cumulus("predict --trace model.py:build --optimizer sgd --json").json
    assert answer["method"] == "trace"
    assert answer["allocated_bytes"] == pytest.approx(2 * 4 * 8192**2, rel=0.15)


def test_a_prediction_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "cumulus_predictor", "predict", "gpt2", "--gpu", "t4"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "cumulus_predictor.estimation" in names
    assert names.isdisjoint({"torch", "pandas", "xgboost", "sklearn", "mlflow", "rich", "yaml"})

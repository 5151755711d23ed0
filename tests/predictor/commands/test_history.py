"""The figures in these profiles are made up, and stay in each test's own home."""

import csv
import io
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus.units import GIB
from cumulus_predictor import estimate
from cumulus_predictor.kinds.workload import Workload
from waiting import until

HEADER = "model,gpu,batch_size,peak_allocated_bytes,peak_reserved_bytes,oom\n"
SIZED = "model,gpu,batch,seq_len,lora_r,peak_device_bytes\n"
ROW = "gpt2,T4,4,1073741824,2147483648,false\n"
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1", "'=1", "'quoted", "2.10", "12e345", "a;=1", 'b",=1', "c\n=1"]


def profile(**changes):
    workload = {"model": "gpt2", "batch_size": 4}
    values = {"gpu_name": "T4", "allocated_bytes": GIB, "reserved_bytes": 2 * GIB, "workload": workload}
    return Profile(**{**values, "recorded_at": 1.7e9, **changes})


def random_profile(draw, number):
    workload = Workload(
        model=draw.choice(FORMULAS),
        config=draw.choice([None, {"model_type": "llama", "rms_norm_eps": 1e-6, "name": "it's, é"}]),
        image_size=draw.choice([None, 512, "480x720"]),
        lora_targets=draw.choice([None, "q_proj v_proj"]),
        autocast_dtype=draw.choice([None, "none", "bf16"]),
        kbit_upcast=draw.choice([None, True, False]),
        torch_version=draw.choice([None, "2.10"]),
    )
    return profile(
        workload=draw.choice([None, workload.to_dict()]),
        device_bytes=draw.choice([None, 3 * GIB]),
        oom=draw.random() < 0.3,
        complete=draw.random() < 0.7,
        run_id=draw.choice(FORMULAS),
        rank=draw.randrange(3),
        largest_batch_shape=draw.choice([None, [4, 2048]]),
        versions=draw.choice([{}, {"torch": "2.10"}]),
        recorded_at=1.7e9 + number / 4,
    )


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.jsonl"])
def test_what_is_exported_is_imported_unchanged_and_once(cumulus, home, name):
    draw = random.Random(0)
    profiles = [random_profile(draw, number) for number in range(200)]
    History().add(profiles)
    assert cumulus("history export", name).status == 0
    home.history.unlink()
    assert cumulus("history import --no-train --json", name).json["imported"] == 200
    assert History().profiles() == profiles
    assert cumulus("history import --no-train", name).out == "Imported 0 profiles; 200 already known.\n"


@pytest.mark.parametrize("text", FORMULAS)
def test_no_exported_cell_is_a_formula_or_loses_digits(cumulus, text):
    History().add([profile(gpu_name=text, run_id=text, workload={"model": text})])
    exported = cumulus("history export").out
    (row,) = csv.DictReader(io.StringIO(exported))
    assert row["gpu_name"] == row["run_id"] == row["model"] == (text if text[0].isalpha() else f"'{text}")


def test_an_export_is_a_table_of_workloads(cumulus):
    History().add([profile(workload={"model": "small", "batch_size": 4, "sequence_length": 64})])
    cumulus("history export out.csv")
    assert cumulus("predict --json --from out.csv").json[0]["method"] == "history"


def test_export_never_overwrites_the_history(cumulus, home):
    History().add([profile()])
    assert "is the history itself" in cumulus("history export --model other", home.history).err
    assert len(History().profiles()) == 1


def test_list_filters_and_keeps_the_newest(cumulus, home):
    assert cumulus("history --json").json == []
    assert not home.root.exists()
    History().add([profile(id="new", recorded_at=1.8e9, oom=True), profile(id="old"), profile(gpu_name="L4\x1b[2J")])
    assert [item["id"] for item in cumulus("history list --gpu t4 --json").json] == ["old", "new"]
    shown = cumulus("history --limit 2").out
    assert "out of memory" in shown
    assert "The newest 2 of 3" in shown
    assert "\x1b" not in shown


def test_the_history_takes_nothing_from_a_stand_in_gpu():
    assert History().add([profile(gpu_name="NVIDIA T4 (stand-in)"), profile(id="real")]) == 1
    assert [item.id for item in History().profiles()] == ["real"]


def test_list_finds_a_gpu_by_any_of_its_names(cumulus):
    History().add([profile(id="large", gpu_name="NVIDIA A100-SXM4-80GB"), profile(gpu_name="NVIDIA A100-PCIE-40GB")])
    assert [item["id"] for item in cumulus("history --gpu a100_80gb --json").json] == ["large"]
    assert len(cumulus("history --gpu a100 --json").json) == 2
    assert "No profile matches" in cumulus("history --gpu abacus").out


def test_a_table_of_measurements_as_a_spreadsheet_saves_it(cumulus):
    Path("clean.csv").write_text(HEADER + ROW)
    Path("saved.csv").write_text(f"Runs\n{HEADER.upper().replace(',', ';')}gpt2;T4;4;1,073,741,824;2\xa0GiB;FALSE\n")
    assert cumulus("history import --no-train --json clean.csv").json["imported"] == 1
    assert cumulus("history import --no-train --json saved.csv").json["already_known"] == 1
    (found,) = History().profiles()
    assert (found.gpu_name, found.allocated_bytes, found.workload["batch_size"]) == ("T4", GIB, 4)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gpt2,T4,4,,,false", "no measurement"),
        ("gpt2,T4,4,12,,false", "add a unit"),
        ("gpt2,T4,4,-5,,false", "allocated_bytes '-5'"),
        ("gpt2,T4,4,3 GiB,2 GiB,false", "impossible"),
        ("gpt2,T4,4,900 GiB,,false", "impossible"),
        ("gpt2,cpu,4,1 GiB,,false", "not a real GPU"),
        ("gpt2,Simulated 24 GiB,4,1 GiB,,false", "not a real GPU"),
        ("gpt2,NVIDIA RTX-4090 (stand-in),4,1 GiB,,false", "not a real GPU"),
        ("gpt2,,4,1 GiB,,false", "not a real GPU"),
        ("gpt2,T4,many,1 GiB,,false", "batch_size 'many'"),
    ],
)
def test_one_invalid_row_stops_the_whole_import(cumulus, row, message):
    Path("in.csv").write_text(f"{HEADER}{ROW}{row}\n")
    result = cumulus("history import --no-train in.csv")
    assert (result.status, History().profiles()) == (2, [])
    assert "\nline 3: " in result.err
    assert message in result.err
    counts = cumulus("history import --no-train --skip-invalid --json in.csv").json
    assert counts == {"imported": 1, "already_known": 0, "invalid": 1}


def test_the_usual_names_of_columns_are_understood(cumulus):
    Path("in.csv").write_text(f"{SIZED}gpt2,T4,4,256,8,3 GiB\n")
    assert cumulus("history import --no-train in.csv").err == ""
    (found,) = History().profiles()
    assert found.workload == {"model": "gpt2", "gpu": "T4", "batch_size": 4, "sequence_length": 256, "lora_rank": 8}


def test_an_import_says_what_it_cannot_learn_from_and_which_columns_it_ignored(cumulus):
    Path("in.csv").write_text("model,gpu,batch_size,toks,peak_device_bytes\ngpt2,T4,4,256,3 GiB\n")
    warnings = cumulus("history import --no-train in.csv").err
    assert "nothing is learned from 1 row without sequence_length" in warnings
    assert "ignored: 'toks'" in warnings


@pytest.mark.parametrize(
    ("figure", "message"), [("71234", "'71234 MiB'"), ("72943616", "at least"), ("9 GiB", "at least")]
)
def test_a_figure_below_what_the_workload_must_hold_is_refused(cumulus, figure, message):
    Path("in.csv").write_text(f"{SIZED}llama-3.1-8b,a100-80gb,4,2048,16,{figure}\n")
    result = cumulus("history import --no-train in.csv")
    assert (result.status, History().profiles()) == (2, [])
    assert message in result.err


def test_profiles_are_removed_by_id_or_by_model_and_can_be_added_again(cumulus):
    first, second, third = profile(), profile(workload={"model": "bert"}), profile(id="own-name")
    History().add([replace(first, complete=False), second, first, third])
    assert first.id[:8] in cumulus("history").out
    assert "Would remove 2 profiles" in cumulus("history remove --model gpt2 --dry-run").out
    assert cumulus("history remove --no-train --json", first.id[:8]).json == {"removed": 1, "ids": [first.id]}
    assert History().profiles() == [second, third]
    assert "Removed 1 profile" in cumulus("history remove --no-train --model bert").out
    History().add([first])
    assert History().profiles() == [third, first]


@pytest.mark.parametrize(
    ("words", "message"),
    [("", "Nothing to remove"), ("run", "start of 2 ids"), ("run-1 other", "matches no"), ("--gpu h100", "No profile")],
)
def test_a_removal_that_is_not_clear_removes_nothing(cumulus, words, message):
    History().add([profile(id="run-1"), profile(id="run-2")])
    result = cumulus(f"history remove --no-train {words}")
    assert (result.status, len(History().profiles())) == (2, 2)
    assert message in result.err


def test_a_bare_out_of_memory_record_raises_the_bound_above_its_gpu(cumulus):
    job = Workload(model="gpt2", gpu="T4", batch_size=1)
    assert estimate(job).required_bytes < 15 * GIB
    Path("in.csv").write_text(f"{HEADER}gpt2,T4,1,,,true\n")
    assert cumulus("history import --no-train in.csv").status == 0
    assert estimate(job).required_bytes > 15 * GIB
    assert cumulus("predict gpt2 -b 1 --gpu t4 --no-advice").status == 1


def test_an_estimate_is_not_a_measurement(cumulus):
    Path("guess.json").write_text(cumulus("predict small --gpu t4 --no-advice --json").out)
    assert "It is an estimate" in cumulus("history import guess.json").err


def test_an_export_of_a_later_release_is_refused(cumulus):
    Path("in.json").write_text(json.dumps([profile().to_dict(), {**profile().to_dict(), "format_version": 2}]))
    assert "Upgrade Cumulus" in cumulus("history import --skip-invalid in.json").err
    assert History().profiles() == []


def test_a_torn_line_spoils_no_other(home):
    first, second = profile(fingerprint="é"), profile(workload={"model": "bert"})
    History().add([first])
    with home.history.open("ab") as stream:
        stream.write(b'{"format_version": 1, "gpu_na')
    History().add([second, replace(first, rank=1)])
    assert History().profiles() == [replace(first, rank=1), second]
    assert History().profiles("é") == [replace(first, rank=1)]
    assert History().profiles(containing="bert") == [second]


def test_imported_profiles_are_learned_from(cumulus, home):
    def workload(batch_size):
        return Workload(model=str(Path("small").absolute()), gpu="A100", batch_size=batch_size, sequence_length=512)

    before, rows = estimate(workload(9)), []
    for job in map(workload, range(2, 42, 2)):
        figures = {name: round(1.3 * getattr(estimate(job), name)) for name in ("allocated_bytes", "reserved_bytes")}
        rows.append({**job.to_dict(), **figures})
    Path("site.json").write_text(json.dumps(rows))
    assert cumulus("history import site.json").status == 0
    log = home.predictor / "refit.log"
    until(lambda: "to learn from" in log.read_text() or "Traceback" in log.read_text())
    assert "Adopted a new model" in log.read_text()
    assert estimate(workload(9)).allocated_bytes > 1.1 * before.allocated_bytes
    assert cumulus("train --if-due").out == "No refit is due.\n"


def test_train_without_a_history_keeps_the_model(cumulus):
    result = cumulus("train --json")
    assert (result.status, result.json["adopted"], result.json["profiles"]) == (0, False, 0)

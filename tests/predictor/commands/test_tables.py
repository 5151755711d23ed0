"""`cumulus predict --from`, on files as people save them."""

import csv
import json
from pathlib import Path

import pytest

from cumulus_predictor import estimate, workload_from_hints
from cumulus_predictor.commands import tables, workloads

HEADER = "model,batch_size,sequence_length,gradient_checkpointing,lora_rank,torch_version\n"
CLEAN = HEADER + "small,2,1024,true,8,2.10\nsmall,1,512,false,,2.10\n"
ENTRIES = (
    '{"model": "small", "batch_size": 2, "sequence_length": 1024, "gradient_checkpointing": true, "lora_rank": 8,'
    ' "torch_version": 2.10}',
    '{"Model": "small", "Batch Size": 1.0, "sequenceLength": "512", "lora_rank": NaN, "torch_version": "2.10"}',
)
SAME_AS_CLEAN = {
    "semicolons.csv": CLEAN.replace(",", ";"),
    "tabs.txt": CLEAN.replace(",", "\t"),
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "titles.csv": "sep=,\nPlanned runs, by model\nmodel\n\n" + CLEAN + ",,,,,\n\n",
    "shouted.csv": CLEAN.replace(HEADER, HEADER.upper().replace("_", " ")).replace("true", "TRUE"),
    "thousands.csv": CLEAN.replace("1024", '"1,024"'),
    "exponent.csv": CLEAN.replace("1024", "1.024E+03"),
    "pasted.csv": f"```csv\n{CLEAN}```\n",
    "spaces.csv": CLEAN.replace("small", '"small"').replace(",", " , "),
    "gaps.csv": CLEAN.replace(",,", ",N/A,"),
    "pandas.csv": f",{HEADER}0,small,2,1024,True,8.0,2.10\n1,small,1,512,False,None,2.10\n",
    "notes.csv": f'notes,config,{HEADER}"two\nlines",A,small,2,1024,1,8,2.10\n,B,small,1,512,0,,2.10\n',
    "joined.csv": CLEAN.replace("small,1", f"{HEADER}small,1"),
    "list.json": f"[{', '.join(ENTRIES)}]",
    "named.json": f'{{"title": "runs", "workloads": [{", ".join(ENTRIES)}]}}',
    "lines.jsonl": "\n".join(ENTRIES),
    "anchors.yaml": (
        "- &base {model: small, batch_size: 1, sequence_length: 512, torch_version: 2.10}\n"
        "- <<: *base\n  batch_size: 2\n  sequence_length: 1,024\n  gradient_checkpointing: yes\n  lora_rank: 8\n"
    ),
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
REFUSED = {
    "empty.csv": ("", "no header with a 'model' column"),
    "bare.csv": (HEADER, "holds no workloads"),
    "twice.csv": ("model,Batch Size,batch_size\nsmall,1,2\n", "'batch_size' is in twice.csv twice"),
    "quote.csv": ('model,note\nsmall,"oops\nsmall,fine\n', "line 2, is not valid CSV"),
    "wide.csv": ("model" + "," * 2000, "over 1,000 columns"),
    "book.xlsx": ("PK", "Save it as CSV"),
    "comma.json": ('[{"model": "small"},]', "line 1 column"),
    "twice.json": ('{"model": "small", "model": "gpt2"}', "'model' is given twice"),
    "deep.json": ("[" * 40 + "]" * 40, "over 32 levels"),
    "deeper.json": ("[" * 200_000, "over 32 levels"),
    "deep.yaml": ("- " * 200_000, "over 32 levels"),
    "twice.yaml": ("model: small\nmodel: gpt2\n", "'model' is given twice"),
    "bomb.yaml": (BOMB, "Check its anchors"),
    "circle.yaml": ("&a [*a]", "Check its anchors"),
    "object.yaml": ("model: !!python/name:os.getcwd", "not valid YAML"),
}


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def read(path):
    return {workloads.row_workload(row, path, {}) for row in workloads.read_rows(path)}


@pytest.mark.usefixtures("cumulus")
@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_reads_as_the_clean_file(name):
    assert read(saved(name, SAME_AS_CLEAN[name])) == read(saved("clean.csv", CLEAN))


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_cause(cumulus, name):
    content, message = REFUSED[name]
    result = cumulus("predict --json --from", saved(name, content))
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_limits_on_size(cumulus, monkeypatch):
    monkeypatch.setattr(tables, "MOST_ROWS", 1)
    assert "has over 1 rows" in cumulus("predict --from", saved("long.csv", CLEAN)).err
    with Path("huge.csv").open("wb") as stream:
        stream.truncate(2**33)
    assert "is larger than 64 MiB" in cumulus("predict --from huge.csv").err


def test_bad_rows_keep_their_place_and_spoil_no_other(cumulus):
    Path("broken").mkdir()
    Path("broken/config.json").write_text('{"model_type": "llama", "hidden_size": "wide"')
    rows = ["small,1,64", "small,two,64", "broken,1,64", "small,1,1,024", "small,1", "small,1,1.024", "small,2,64"]
    table = saved("mixed.csv", "\n".join(["model,batch_size,sequence_length", *rows]))
    result = cumulus("predict --json --from", table)
    first, *errors, last = result.json
    assert first.items() <= cumulus("predict small -b 1 -s 64 --json").json.items()
    assert last.items() <= cumulus("predict small -b 2 -s 64 --json").json.items()
    causes = ["line 3: batch_size 'two'", "line 4: config", "line 5: It has 4 cells", "line 6: It has 2", "'1.024'"]
    assert all(
        list(error) == ["error"] and cause in error["error"] for error, cause in zip(errors, causes, strict=True)
    )
    assert (result.status, result.err) == (0, "5 of 7 rows could not be answered.\n")
    assert cumulus("predict --gpu h100 --from", table).status == 2


def test_options_apply_to_every_row(cumulus):
    table = saved("jobs.csv", "model,batch_size,gpu,weights_dtype\nsmall,1,H100,fp32\nsmall,512,H100,fp32\n")
    result = cumulus("predict --json --gpu t4 --precision bf16-true --from", table)
    assert (result.status, [row["verdict"] for row in result.json]) == (1, ["fits", "too small"])
    alone = cumulus("predict small --json --no-advice -b 1 --gpu t4 --precision bf16-true").json
    assert alone.items() >= result.json[0].items()


def test_a_quick_table_has_the_same_tensors(cumulus):
    saved("jobs.csv", CLEAN)
    full, quick = (cumulus("predict --json --from jobs.csv", option).json for option in ("--no-quick", "--quick"))
    assert (full[0]["method"], quick[0]["method"]) == ("formula", "sweep")
    assert [row["allocated_bytes"] for row in quick] == pytest.approx([row["allocated_bytes"] for row in full], 0.01)


def test_a_folder_is_found_beside_the_table(cumulus, tmp_path, monkeypatch):
    expected = cumulus("predict --json --from", saved("jobs.csv", CLEAN)).json
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert cumulus("predict --json --from ../jobs.csv").json == expected


def test_an_entry_may_be_a_jobs_hints(cumulus):
    entry = {"model_architecture": {"base_model": "small"}, "training_config": {"batch_size": 3}}
    (answer,) = cumulus("predict --json --from", saved("job.json", json.dumps(entry))).json
    assert answer == estimate(workload_from_hints(**entry)).to_dict()


def test_hints_with_a_rank_of_zero_train_fp32_weights():
    job = workload_from_hints({"base_model": "gpt2", "lora_rank": 0}, {"precision": "fp16", "cfg_scale": "7.5"})
    assert (job.lora_rank, job.weights_dtype, job.autocast_dtype) == (None, "fp32", "fp16")


def test_text_shows_each_note_once(cumulus):
    shown = cumulus("predict --from", saved("gpus.csv", "model,gpu\nsmall,T4\nsmall,abacus\nsmall,abacus\n")).out
    weights, note = shown.splitlines()[4:]
    assert weights == "Row 1 and 2 more: fp32 weights are assumed."
    assert note.startswith("Row 2 and 1 more: GPU 'abacus'")


def test_a_misspelt_column_gets_a_warning(cumulus):
    result = cumulus("predict --from", saved("typo.csv", "model,sequence_lenght,owner\nsmall,64,x\n"))
    assert result.err == "Warning: column 'sequence_lenght' is ignored. Did you mean 'sequence_length'?\n"


def test_the_usual_names_of_columns_give_the_same_answer(cumulus):
    tables = (
        "model,batch_size,sequence_length\nsmall,8,512\n",
        "Model Name,batch,seq_len\nsmall,8,512\n",
        "model,batch,batch_size,max_seq_length\nsmall,64,8,512\n",
        '[{"model": "small", "per_device_train_batch_size": 8, "cutoff_len": 512}]',
    )
    answers = [cumulus("predict --json --from", saved("jobs.txt", table)).json[0] for table in tables]
    assert len({answer["required_bytes"] for answer in answers}) == 1


def test_two_usual_names_for_one_column_are_refused(cumulus):
    result = cumulus("predict --from", saved("jobs.csv", "model,seq_len,max_length\nsmall,8,512\n"))
    assert "Keep one of 'seq_len' and 'max_length'" in result.err


def test_an_unknown_column_is_reported_only_beside_an_assumed_setting(cumulus):
    header = "model,batch_size,sequence_length,precision,optimizer,attention,toks\n"
    table = saved("jobs.csv", f"{header}small,8,,32,sgd,sdpa,512\nsmall,8,64,32,sgd,sdpa,512\n")
    result = cumulus("predict --json --from", table)
    (note,), none = (answer["notes"] for answer in result.json)
    assert note.startswith("sequence_length had to be assumed, while these columns were ignored: 'toks'.")
    assert (none, result.err) == ([], f"Warning: {note}\n")
    assert f"Row 1: {note}" in cumulus("predict --from", table).out


def test_a_name_cannot_control_the_terminal(cumulus):
    shown = cumulus("predict --from", saved("odd.csv", "model\nsmall\nx\x1b]0;title\x07\n")).out
    assert "title" in shown
    assert "\x1b" not in shown


def test_every_row_of_the_measurement_table_is_read(capsys):
    path = Path(__file__).parents[3] / "data" / "measurements.csv"
    found = [workloads.row_workload(row, path, {}) for row in workloads.read_rows(path)]
    with path.open(newline="") as stream:
        expected = [(row["model"], int(row["batch_size"])) for row in csv.DictReader(stream)]
    assert [(workload.model, workload.batch_size) for workload in found] == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "model\tbatch_size\tlayers (q, k, v)\nsmall\t8\t1, 2, 3"),
        ("a.csv", "model;batch_size;loss (train, val, test)\nsmall;8;1, 2, 3"),
        ("a.csv", "model,batch_size,note\nsmall,8,a\0b"),
        ("a.yaml", "- model: small\n  batch_size: 8\n  note: \u201cbaseline\u201d"),
    ],
)
def test_what_stands_in_an_ignored_column_does_not_matter(cumulus, name, text):
    Path(name).write_text(text)

    (answer,) = cumulus("predict --json --from", name).json

    assert answer["allocated_bytes"] == cumulus("predict small -b 8 --json").json["allocated_bytes"]

"""The figures in the fixtures are made up."""

import shutil
from pathlib import Path

import pytest

from cumulus.errors import NewerFormatError
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus_predictor.commands.exchange import read_file

FOLDER = Path(__file__).parent
PROFILES = [
    Profile(
        gpu_name="Tesla T4",
        gpu_total_bytes=15_000_000_000,
        allocated_bytes=2_000_000_000,
        reserved_bytes=2_500_000_000,
        device_bytes=2_700_000_000,
        limit_bytes=4_000_000_000,
        workload={
            "model": "gpt2",
            "batch_size": 4,
            "lora_rank": 8,
            "lora_targets": ["c_attn"],
            "torch_version": "2.10",
        },
        fingerprint="fingerprint-a",
        run_id="run-a",
        attempt=2,
        rank=1,
        peak_phase="backward",
        largest_batch_shape=[4, 512],
        versions={"torch": "2.10"},
        allocator_settings="max_split_size_mb:512",
        id="first",
        recorded_at=1_750_000_000.5,
    ),
    Profile(gpu_name="Tesla T4", oom=True, complete=False, id="second", recorded_at=1_750_000_060.0),
]


def test_version_1_opens():
    assert History(FOLDER / "history-v1.jsonl").profiles() == PROFILES


@pytest.mark.parametrize("name", ["export-v1.csv", "history-v1.jsonl"])
def test_version_1_imports(name):
    assert read_file(FOLDER / name) == (PROFILES, [])


def test_a_newer_version_is_refused_and_left_untouched(tmp_path):
    path = Path(shutil.copy(FOLDER / "history-v1.jsonl", tmp_path))
    path.write_bytes(content := path.read_bytes() + b'{"format_version": 2}\n{"format_ver')
    with pytest.raises(NewerFormatError, match="Upgrade Cumulus"):
        History(path).profiles()
    with pytest.raises(NewerFormatError, match="Upgrade Cumulus"):
        History(path).add(PROFILES)
    assert path.read_bytes() == content

import json

import pytest

from cumulus.errors import InputError
from cumulus.profiles.history import History
from cumulus.profiles.profile import Profile
from cumulus_predictor import Workload
from cumulus_predictor.commands.dates import read_time

MARCH_25 = 1742860800
DATES = [
    "2025-03-25",
    "2025/03/25",
    "2025.3.25",
    "25.03.2025",
    "3/25/2025",
    "25 March 2025",
    "Mar 25, 2025",
    "20250325",
]
TIMES = ["2025/03/25 14:00", "3/25/2025 2:00:00 PM", "2025-03-25 14:00:00 UTC", "Tue, 25 Mar 2025 15:00:00 +0100"]


def test_a_date_that_can_mean_one_day_is_read():
    assert {read_time("at", text) for text in DATES} == {MARCH_25}
    assert {read_time("at", text) for text in TIMES} == {MARCH_25 + 14 * 3600}
    assert read_time("at", "2025/03/04") == MARCH_25 - 21 * 86400


@pytest.mark.parametrize(
    "text", ["03/04/2025", "25/03/25", "March 2025", "2025", "2025-03-25 14:00 CST", "soon", "9" * 99]
)
def test_any_other_is_refused(text):
    with pytest.raises(InputError, match="is not a time, or could be two"):
        read_time("at", text)


def test_damaged_lines_change_no_answer(cumulus, home):
    workload = Workload(model="gpt2", batch_size=2, sequence_length=64).to_dict()
    good = Profile(
        gpu_name="NVIDIA A100-SXM4-80GB", allocated_bytes=3 * 2**30, device_bytes=4 * 2**30, workload=workload
    )
    History().add([good])
    commands = ["history list", "history list --json", "predict gpt2 -b 2 -s 64 --gpu a100 --no-advice --json"]
    before = [cumulus(command).out for command in commands]
    record = json.loads(home.history.read_text())

    with home.history.open("a") as lines:
        for name in record.keys() - {"format_version"}:
            print(json.dumps({**record, "id": name, name: [{}]}), file=lines)
        for damage in (
            {"recorded_at": 1e99},
            {"device_bytes": float("nan")},
            {"allocated_bytes": "3"},
            {"gpu_name": None},
        ):
            print(json.dumps({**record, "id": "other", **damage}), file=lines)
    assert [cumulus(command).out for command in commands] == before

    with home.history.open("a") as lines:
        for damage in ({"batch_size": [1]}, {"model": 3.5}, {"config": "x"}, {"unheard_of": 1}):
            print(json.dumps({**record, "id": str(damage), "workload": workload | damage}), file=lines)
    assert [cumulus(command).out for command in commands][2] == before[2]

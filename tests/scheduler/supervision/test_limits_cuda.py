"""PyTorch jobs under the real daemon and supervisor, on the GPUs that the driver shows."""

import pytest

from cumulus.tracking.events import read_profiles
from cumulus.units import GIB
from gpu import HOLDINGS, ON_STAND_IN, assert_only_measurements_are_history
from waiting import until

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def on_the_drivers_gpus(cluster, tmp_path):
    cluster.configure(simulated_gpus=[], reservations_folder=str(tmp_path / "shares"))


def test_a_job_that_hits_its_cap_returns_with_more(cluster):
    job_id = cluster.run("import torch; torch.empty(3 * 2**30, dtype=torch.uint8, device='cuda')", vram_gb=3)

    profiles, status = read_profiles(cluster.client.folder(job_id)), cluster.json("status", job_id)
    assert (status["attempt"], status["vram_bytes"]) == (2, 4.5 * GIB)
    assert {(item.attempt, item.oom, item.limit_bytes) for item in profiles} == {
        (1, True, 3 * GIB),
        (2, False, 4.5 * GIB),
    }
    filled, empty = ("stand_in", "measured") if ON_STAND_IN else ("measured", "stand_in")
    assert (status[filled]["allocated_bytes"], status[empty]) == (3 * GIB, None)
    until(lambda: ON_STAND_IN or len(cluster.json("history")) == len(profiles))
    assert_only_measurements_are_history(profiles)


@pytest.mark.usefixtures("two_gpus", "listed_processes")
def test_a_distributed_job_whose_tensors_fit_stays_within_its_share_however_much_it_caches(cluster):
    source = """
    import torch.distributed as dist

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))
    outside = held_bytes() - torch.cuda.memory_reserved()
    wait_until(lambda: cap_bytes(torch.cuda.current_device()) <= 4 * 2**30 - outside + 1)
    most = 0
    for size in range(100, 200, 2):  # Each is too large for any cached segment.
        torch.empty(size * 2**20, dtype=torch.uint8, device="cuda")
        most = max(most, held_bytes())
    print("most", most)
    dist.destroy_process_group()
    """

    job_id = cluster.run(HOLDINGS + source, gpu_count=2, vram_gb=4, env={"NCCL_SOCKET_IFNAME": "lo"})

    assert cluster.client.get_job(job_id).attempt == 1
    assert 3 * GIB < int(cluster.output(job_id).rpartition("most")[2].split()[0]) <= 4 * GIB

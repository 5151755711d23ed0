import pytest

from cumulus.units import GIB
from cumulus.vram.nvml import GpuReading, NoDriverError, read_gpus


def test_capacity_leaves_out_what_the_driver_keeps(driver):
    driver.plug(24, 80)
    program = driver.start_program(3, gpu=1)

    assert read_gpus() == [
        GpuReading("GPU-0", 0, "NVIDIA GeForce RTX 4090", 24 * GIB, 0, {}),
        GpuReading("GPU-1", 1, "NVIDIA GeForce RTX 4090", 80 * GIB, 3 * GIB, {program.pid: 3 * GIB}),
    ]


def test_a_size_that_the_driver_hides_stays_unknown(driver):
    program = driver.start_program(3, size_shown=False)

    (gpu,) = read_gpus()
    assert (gpu.used_bytes, gpu.process_bytes) == (3 * GIB, {program.pid: None})


def test_an_early_fork_of_the_bindings_is_named(monkeypatch):
    monkeypatch.delattr("pynvml.nvmlMemory_v2")

    with pytest.raises(NoDriverError, match="too old"):
        read_gpus()


def test_a_lost_gpu_does_not_hide_the_others(driver):
    driver.plug(24, 24)
    driver.lose(0)

    assert [(gpu.uuid, gpu.index) for gpu in read_gpus()] == [("GPU-1", 1)]


def test_a_missing_driver_is_named(driver):
    driver.state.unlink()

    with pytest.raises(NoDriverError, match="Driver Not Loaded"):
        read_gpus()

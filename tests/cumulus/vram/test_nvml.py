import ctypes
import os
import subprocess
import sys
import textwrap

import pynvml
import pytest

from cumulus.units import GIB
from cumulus.vram import nvml
from cumulus.vram.nvml import GpuReading, NoDriverError, read_gpus, release_driver, survey_gpus
from nvidia_driver import build_library


def counter(name):
    return ctypes.c_int.in_dll(pynvml.nvmlLib, name).value


def run(source, **variables):
    argv = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(argv, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True, timeout=60).stdout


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


def test_every_gpu_that_is_left_out_has_its_reason(driver):
    driver.plug(*[24] * 7)
    driver.lose(0)
    driver.deny(1)
    driver.divide(2)
    driver.divide(3, as_root=True)
    driver.hide_memory(4)
    driver.set_compute_mode(5, "PROHIBITED")

    survey = survey_gpus()

    assert [gpu.uuid for gpu in survey.usable] == ["GPU-6"]
    words = ["GPU is lost", "may not open", "-i 2 -mig 0", "-i 3 -mig 0", "Not Supported", "-i 5 -c DEFAULT"]
    for index, (gpu, word) in enumerate(zip(survey.left_out, words, strict=True)):
        assert str(gpu).startswith(f"GPU {index} ")
        assert word in str(gpu)


@pytest.mark.parametrize(
    ("name", "total", "available", "process", "capacity", "used"),
    [
        ("NVIDIA GB10", 128, 122, 0, 112, 0),
        ("NVIDIA GB10", 128, 72, 50, 112, 50),
        ("NVIDIA GB10", 128, 42, 50, 112, 70),
        ("Orin (nvgpu)", 8, 5, 0, 6, 1),
    ],
)
def test_an_integrated_gpu_has_the_ram_but_for_the_systems_part(
    driver, tmp_path, monkeypatch, name, total, available, process, capacity, used
):
    figures = tmp_path / "meminfo"
    figures.write_text(f"MemTotal:   {total * 2**20} kB\nMemFree:  5 kB\nMemAvailable:   {available * 2**20} kB\n")
    monkeypatch.setattr(nvml, "_MEMORY_FIGURES", figures)
    driver.plug(0, name=name)
    driver.hide_memory(0)
    driver.charge(os.getpid(), process)

    (gpu,) = read_gpus()
    assert (gpu.is_unified, gpu.capacity_bytes, gpu.used_bytes) == (True, capacity * GIB, used * GIB)


def test_a_library_without_the_optional_functions_is_enough(driver, tmp_path):
    library = build_library(tmp_path, "-DMINIMAL")
    source = """
        from cumulus.vram.nvml import read_gpus
        print([(gpu.uuid, gpu.capacity_bytes, gpu.compute_mode, gpu.pci_address) for gpu in read_gpus()])
    """
    assert run(source, **driver.environment(library)) == f"{[('GPU-0', 24 * GIB, 'shared', None)]}\n"


def test_readings_share_one_initialisation_until_the_driver_is_released(driver):
    release_driver()
    initialisations, holders = counter("initialisations"), counter("holders")

    assert [len(read_gpus()) for _ in range(5)] == [1] * 5
    assert counter("initialisations") == initialisations + 1
    release_driver()
    assert counter("holders") == holders


def test_a_reading_survives_a_shutdown_by_other_code(driver):
    before = read_gpus()
    while counter("holders"):
        pynvml.nvmlShutdown()

    assert read_gpus() == before


def test_the_driver_is_not_held_while_a_gpu_needs_a_reset(driver):
    release_driver()
    holders = counter("holders")
    driver.lose(0)

    assert (read_gpus(), counter("holders")) == ([], holders)


def test_a_child_that_is_forked_during_a_reading_makes_its_own_connection(driver):
    source = """
        import ctypes, os, signal, threading
        import pynvml
        from cumulus.vram.nvml import read_gpus

        def follow():
            while True:
                read_gpus()

        read_gpus()
        holders = ctypes.c_int.in_dll(pynvml.nvmlLib, "holders")
        threading.Thread(target=follow, daemon=True).start()
        for _ in range(20):
            if not os.fork():
                signal.alarm(10)
                print(holders.value, len(read_gpus()), holders.value, flush=True)
                os._exit(0)
            os.wait()
    """
    assert run(source) == "0 1 1\n" * 20

"""Pretend hardware under the real pynvml. The `driver` fixture installs it for a test and all that it starts."""

import os
import subprocess
import sys
from pathlib import Path

import pynvml

from cumulus.units import GIB

USE_GPU = """
    import os, pathlib, sys, time
    def use(gib):
        index = os.environ["CUMULUS_GPUS"].rpartition("-")[2]
        with open(os.environ["NVML_STAND_IN"], "a") as state:
            print("process", index, os.getpid(), os.getpid(), int(gib * 2**30), 1, file=state)
"""
"""The start of a job's script. After `use(gib)` the driver reports that much for it."""


def build_library(folder, *flags):
    library = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", *flags, "-o", library, source], check=True)
    return library


class Driver:
    def __init__(self, state):
        self.state = state
        self._programs = []
        self.plug(24)

    def plug(self, *sizes_gib, name="NVIDIA GeForce RTX 4090"):
        """Replace the GPUs, which are GPU-0, GPU-1 and so on. The driver keeps a further 0.5 GiB of each."""
        lines = [f"gpu GPU-{n} {int((size + 0.5) * GIB)} {GIB // 2} {name}\n" for n, size in enumerate(sizes_gib)]
        self.state.with_suffix(".new").write_text("".join(lines))
        self.state.with_suffix(".new").replace(self.state)

    def lose(self, gpu):
        self._add(f"lost {gpu}")

    def deny(self, gpu):
        self._add(f"denied {gpu}")

    def hide_memory(self, gpu):
        """As a GPU without memory of its own does."""
        self._add(f"memory_error {gpu} {pynvml.NVML_ERROR_NOT_SUPPORTED}")

    def divide(self, gpu, as_root=False):
        """Turn MIG on. Only root is then told of the GPU's memory."""
        self._add(f"mig {gpu}")
        if not as_root:
            self._add(f"memory_error {gpu} {pynvml.NVML_ERROR_NO_PERMISSION}")

    def set_compute_mode(self, gpu, mode):
        self._add(f"compute_mode {gpu} {getattr(pynvml, f'NVML_COMPUTEMODE_{mode}')}")

    def move_to_bus(self, gpu, bus):
        self._add(f"bus {gpu} {bus}")

    def charge(self, pid, gib, gpu=0, shown_pid=None, size_shown=True):
        self._add(f"process {gpu} {pid} {shown_pid or pid} {int(gib * GIB)} {int(size_shown)}")

    def start_program(self, gib, **options):
        """Somebody else's, on the GPU until it is killed."""
        self._programs.append(subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE))
        self.charge(self._programs[-1].pid, gib, **options)
        return self._programs[-1]

    def environment(self, library):
        search_path = os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]))
        return {"NVML_STAND_IN": str(self.state), "LD_LIBRARY_PATH": search_path}

    def close(self):
        for program in self._programs:
            program.kill()
            program.communicate()

    def _add(self, line):
        with self.state.open("a") as stream:
            print(line, file=stream)

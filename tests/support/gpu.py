"""For the `cuda` tests, which run on a real GPU and on the stand-in alike."""

import os

from cumulus.profiles.history import History

ON_STAND_IN = "STAND_IN_FOLDER" in os.environ

HOLDINGS = """
    import ctypes, os, time, torch
    from cumulus.vram.nvml import read_gpus

    def held_bytes():
        return sum(gpu.process_bytes.get(os.getpid()) or 0 for gpu in read_gpus())

    def cap_bytes(device=0):
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        return round(torch.cuda.get_per_process_memory_fraction(device) * total_bytes)

    def cuda_malloc(size):
        address = ctypes.c_void_p()
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        return address.value

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)
"""
"""The start of a script that looks at its own memory, or takes some behind PyTorch's back."""


def assert_only_measurements_are_history(profiles):
    """Given all the profiles that a test made: the history has them if the GPU is real, and else nothing."""
    assert {profile.is_stand_in for profile in profiles} == {ON_STAND_IN}
    assert {kept.id for kept in History().profiles()} == {profile.id for profile in profiles if not ON_STAND_IN}

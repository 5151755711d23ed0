"""What a toy script has seen, one line for each thing, and the signal that it sends itself at one of them."""

import hashlib
import json
import os
import signal

import torch


def see(place, *values):
    """STOP_AT names a place, and STOPPED_RANK the one rank that hears the signal."""
    rank = os.environ.get("RANK", "0")
    with open(f"{os.environ['TRACE']}.{rank}", "a") as trace:  # noqa: PTH123
        print(json.dumps([place, *values]), file=trace)
    if place == os.environ.get("STOP_AT") and rank == os.environ.get("STOPPED_RANK", rank):
        os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGTERM")))


def checksum(tensors):
    whole = [getattr(tensor, "full_tensor", tensor.detach)().detach().cpu().flatten() for tensor in tensors]
    return hashlib.sha1(b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in whole)).hexdigest()

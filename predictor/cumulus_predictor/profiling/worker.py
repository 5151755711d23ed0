"""The process behind a `Bench`: a request a line on standard input, and a reply a line on standard output.

Each request runs in a process of its own, so that it starts with an empty allocator and a new CUDA context. That is a
fork where it can be, since importing the libraries takes longer than most measurements.
"""

import json
import os
import signal
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from cumulus.errors import CumulusError
from cumulus_predictor.profiling.bench import ALLOCATOR_VARIABLES, WORKER

Message = dict[str, Any]


def main() -> None:
    if len(sys.argv) > 1:  # Started afresh for one request.
        _serve(Path(sys.argv[1]))
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for a reply.
    for line in sys.stdin:
        request = json.loads(line)
        _preload(request)
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(_in_child(request, Path(folder) / "message.json")), file=replies)


def _preload(request: Message) -> None:
    names = ["torch"]
    if request["task"] == "measure":
        names += ["transformers.modeling_utils", "peft"]
        if request["loop"] == "lightning":
            names.append("lightning.pytorch")
        if "vae" in request["workload"]:  # A diffusion job always says what becomes of it.
            names.append("diffusers.models.modeling_utils")
    for name in names:
        with suppress(ImportError):  # A workload that needs it will say so.
            import_module(name)


def _in_child(request: Message, message: Path) -> Message:
    message.write_text(json.dumps(request))
    if (child := os.fork()) == 0:
        try:
            signal.alarm(request["seconds"])
            expandable = request.get("workload", {}).get("expandable_segments")
            # PyTorch reads the allocator's settings when it loads, and CUDA does not survive a fork once started.
            if expandable or sys.modules["torch"].cuda._is_in_bad_fork():
                settings = {ALLOCATOR_VARIABLES[1]: "expandable_segments:True"} if expandable else {}
                os.execve(WORKER[0], [*WORKER, str(message)], {**os.environ, **settings})
            _serve(message)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGALRM:
        return {"error": f"It took more than {request['seconds']} s."}
    if status:
        return {"error": f"Its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}."}
    return dict(json.loads(message.read_text()))


def _serve(message: Path) -> NoReturn:
    """Replace the request in `message` with the reply."""
    request = json.loads(message.read_text())
    try:
        from cumulus_predictor.profiling import measurement

        if request["task"] == "describe":
            reply = measurement.describe_machine()
        else:
            profile = measurement.measure(request["workload"], request["loop"], request["device"], message.parent)
            reply = {"profile": profile and profile.to_dict()}
    except Exception as error:  # Whatever a model's code raises, the sweep goes on to the next.
        reply = {"error": str(error) if isinstance(error, CumulusError) else f"{type(error).__name__}: {error}"[:500]}
    message.write_text(json.dumps(reply))
    os._exit(0)

"""One rank's own state as a single tensor, so that the checkpoint around it loads in torch's weights-only mode."""

import io
import pickle
from typing import Any

import numpy as np
import torch

_NUMPY_PARTS = [
    *(np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *(type(np.dtype(code)) for code in "?bBhHiIlLefdU"),
]


def pack(state: dict[str, Any]) -> torch.Tensor:
    stream = io.BytesIO()
    torch.save(state, stream)
    return torch.frombuffer(bytearray(stream.getbuffer()), dtype=torch.uint8)


def unpack(packed: torch.Tensor, *, trusted: bool, device: torch.device) -> dict[str, Any]:
    """Tensors that were on a GPU come back on `device`. Raises UnpicklingError for objects that need trust."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type != "cuda" else storage.cuda(device.index)

    with torch.serialization.safe_globals(_NUMPY_PARTS):  # type: ignore[arg-type]
        return dict(torch.load(io.BytesIO(packed.numpy().tobytes()), map_location=place, weights_only=not trusted))


def can_pack(value: object) -> bool:
    try:
        torch.save(value, io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True

"""The stand-in machine's `nvidia-smi`, for shell scripts that count GPUs or ask their size. It runs as a file."""

import argparse
import os


def _fields(index: int) -> dict[str, str]:
    size, capability = int(os.environ["STAND_IN_TOTAL_BYTES"]) >> 20, int(os.environ["STAND_IN_CAPABILITY"])
    return {
        "index": str(index),
        "count": os.environ["STAND_IN_GPUS"],
        "name": os.environ["STAND_IN_NAME"],
        "uuid": f"GPU-00000000-0000-0000-0000-{index:012x}",
        "compute_cap": str(capability / 10),
        "driver_version": "580.00",
        "memory.total": f"{size} MiB",
        "memory.free": f"{size} MiB",
        "memory.used": "0 MiB",
        "utilization.gpu": "0 %",
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    parser.add_argument("--id", "-i")
    asked, _ = parser.parse_known_args()
    gpus = [_fields(index) for index in range(int(os.environ["STAND_IN_GPUS"]))]
    names = [name.strip() for name in (asked.query_gpu or "").split(",") if name]
    if names and "noheader" not in asked.format:
        print(*names, sep=", ")
    for gpu in gpus[: 1 if asked.id else None]:
        values = [gpu.get(name.removeprefix("gpu_"), "[N/A]") for name in names]
        if "nounits" in asked.format:
            values = [value.removesuffix(" MiB").removesuffix(" %") for value in values]
        print(", ".join(values) or "GPU {index}: {name} (UUID: {uuid})".format_map(gpu))


if __name__ == "__main__":
    main()

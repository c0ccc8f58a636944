"""Values of SGLang's flags whose meaning depends on other flags. They are resolved after parsing."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from pdserve.cli.sglang import tables
from pdserve.cli.usage import GivenFlag, UsageError, split_flags
from pdserve.errors import StartupError

IB_DEVICE = "--disaggregation-ib-device"


def resolve_dependent_values(command: str, arguments: argparse.Namespace, words: Sequence[str]) -> None:
    """Changes `arguments`, which were parsed from the command line `words`."""
    chunk = _last_given(words, "--chunked-prefill-size", *tables.WORKER.aliases["--chunked-prefill-size"].split())
    if chunk is not None and " ".join(chunk.values) in tables.UNCHUNKED and arguments.enable_dp_attention:
        arguments.chunked_prefill_size *= arguments.dp_size  # the replicas divide a size, but not "no chunks"

    devices = _last_given(words, "--ib-device", IB_DEVICE)
    if devices is not None and devices.flag == IB_DEVICE and command != "serve":
        arguments.ib_device = _devices_by_rank(command, " ".join(devices.values), arguments.base_gpu_id)


def _last_given(words: Sequence[str], *spellings: str) -> GivenFlag | None:
    """The last use of a flag, in any of its spellings."""
    found = [given for given in split_flags(words) if given.flag in spellings]
    return found[-1] if found else None


def _devices_by_rank(command: str, value: str, base_gpu_id: int) -> str:
    """SGLang maps GPU numbers to RDMA devices, in JSON or a JSON file. Our --ib-device maps a node's ranks."""
    from pdserve.system.text_files import read_json

    is_file = value.endswith(".json")
    if not is_file and not value.lstrip().startswith("{"):
        return value
    if command == "up":
        raise UsageError(f"{IB_DEVICE} by GPU needs `pdserve prefill` and `decode`. Here, give --ib-device by rank.")
    try:
        by_gpu = read_json(Path(value).expanduser()) if is_file else json.loads(value)
        by_rank = {int(gpu) - base_gpu_id: names for gpu, names in by_gpu.items()}
    except StartupError as error:
        raise UsageError(f"{IB_DEVICE}: {error}") from None
    except ValueError:
        raise UsageError(f'{IB_DEVICE} must be a list of devices, or JSON such as {{"0": "mlx5_0"}}') from None
    if 0 not in by_rank:
        raise UsageError(f"{IB_DEVICE} has no entry for GPU {base_gpu_id}, which is the --base-gpu-id")
    return json.dumps({rank: names for rank, names in by_rank.items() if rank >= 0})

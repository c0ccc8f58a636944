"""From a worker's flags to the transfer backends that it runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from transfer_backends import Backend, Options, TransferError, load

AUTO_BACKENDS = {"cpu": ("shm", "tcp"), "cuda": ("cuda_ipc", "tcp")}
"""What `--transfer-backend auto` means on each device, best first."""


def backend_options(config: WorkerConfig, keys: tuple[bytes, ...] = ()) -> Options:
    """A worker's flags and cluster keys, as the options of a transfer backend."""
    return Options(
        host=config.host,
        port=config.transfer_port,
        timeout=config.heartbeat_timeout,
        keys=keys,
        protocol=config.transfer_protocol,
        ib_device=config.ib_device,
        ib_traffic_class=config.ib_traffic_class,
        role="sender" if config.role == "prefill" else "receiver",
    )


def choose_backends(config: WorkerConfig) -> dict[str, type[Backend]]:
    """The classes of a worker's backends, by name and best first. Raises StartupError if one cannot run here.

    That check is quick, and comes before the model is loaded.
    """
    names = _backend_names(config)
    try:
        backends = {name: load(name) for name in names}
    except TransferError as error:
        raise StartupError(str(error)) from error
    for name, backend in backends.items():
        if config.device not in backend.devices:
            way_out = "Leave --transfer-backend out" if config.device in AUTO_BACKENDS else "Choose ascend"
            raise StartupError(
                f"the {name} transfer backend moves {' and '.join(backend.devices)} memory, "
                f"and the pool is on --device {config.device}. {way_out}."
            )
        with reporting_startup_errors(name):
            backend.check(backend_options(config))
    return backends


def _backend_names(config: WorkerConfig) -> tuple[str, ...]:
    if config.transfer_backend != "auto":
        return (config.transfer_backend,)
    if config.device not in AUTO_BACKENDS:
        raise StartupError(f"--transfer-backend auto cannot move a pool on --device {config.device}. Choose ascend.")
    if config.transfer_protocol not in (None, "tcp") or config.ib_device or config.ib_traffic_class is not None:
        raise StartupError(
            "--transfer-backend auto has no RDMA and no protocol but tcp. Choose mooncake, nixl or ascend."
        )
    return ("tcp",) if config.transfer_protocol else AUTO_BACKENDS[config.device]


@contextmanager
def reporting_startup_errors(name: str) -> Iterator[None]:
    """Turn a TransferError into a StartupError that names the backend."""
    try:
        yield
    except TransferError as error:
        raise StartupError(f"the {name} transfer backend cannot run: {error}") from error

"""The few calls of NVIDIA's driver that moving GPU memory takes.

They use a device's primary context, as torch does, and never the default stream.
"""

import contextlib
import ctypes
import functools
import logging
import weakref
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transfer_backends.interface import Addresses, TransferError, Wait
from transfer_backends.region import Region, index_of

log = logging.getLogger(__name__)

LIBRARY = "libcuda.so.1"
BLOCK = 2 << 20  # the driver packs smaller allocations into one block, all of which a peer would map
HANDLE_BYTES = 64

# Flags of the driver.
NON_BLOCKING = 1
LAZY_PEER_ACCESS = 1
PORTABLE_AND_MAPPED = 3


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * HANDLE_BYTES),)


CALLS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetPCIBusId": [c_char_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxGetStreamPriorityRange": [POINTER(c_int), POINTER(c_int)],
    "cuStreamCreateWithPriority": [POINTER(c_void_p), c_uint, c_int],
    "cuStreamSynchronize": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemGetAddressRange_v2": [POINTER(c_uint64), POINTER(c_size_t), c_uint64],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostGetDevicePointer_v2": [POINTER(c_uint64), c_void_p, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuIpcGetMemHandle": [POINTER(_Handle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _Handle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
}


def device_count() -> int:
    """The number of GPUs: 0 where there is no driver, or it does not start."""
    try:
        return int(_result("cuDeviceGetCount", c_int))
    except TransferError:
        return 0


def require_device() -> None:
    if not _result("cuDeviceGetCount", c_int):
        raise TransferError("there is no NVIDIA GPU here")


def use(device: str) -> None:
    """Makes this GPU the calling thread's, for the driver and for every library above it."""
    _call("cuCtxSetCurrent", _context(index_of(device)))


def allocate(nbytes: int, device: str) -> Region:
    """A region of zeroed GPU memory that shares its allocation with nothing, so that it can be exported."""
    stream = _stream(device)
    pci = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", pci, len(pci), _result("cuDeviceGet", c_int, index_of(device)))
    size = -(-nbytes // BLOCK) * BLOCK
    owner = _Allocation(device, _result("cuMemAlloc_v2", c_uint64, size))
    _call("cuMemsetD8Async", owner.address, 0, size, stream)
    _call("cuStreamSynchronize", stream)
    return Region.wrap(owner, owner.address, nbytes, f"cuda:{index_of(device)}", pci.value.decode().lower())


def read(region: Region) -> NDArray[np.uint8]:
    """A copy of a whole GPU region on the host."""
    content = np.empty(region.nbytes, np.uint8)
    stream = _stream(region.device)
    _call("cuMemcpyDtoHAsync_v2", content.ctypes.data, region.address, region.nbytes, stream)
    _call("cuStreamSynchronize", stream)
    return content


def write(region: Region, content: NDArray[np.uint8]) -> None:
    """Fill a whole GPU region from the host."""
    content = np.ascontiguousarray(content).reshape(region.nbytes)
    stream = _stream(region.device)
    _call("cuMemcpyHtoDAsync_v2", region.address, content.ctypes.data, region.nbytes, stream)
    _call("cuStreamSynchronize", stream)


def copy(device: str, targets: Addresses, sources: Addresses, lengths: Addresses) -> Wait:
    """A `DeviceCopy` that needs no kernel, and costs a call for each piece."""
    stream = _stream(device)
    wait = functools.partial(_call, "cuStreamSynchronize", stream)
    with contextlib.ExitStack() as on_error:
        on_error.callback(wait)
        for piece in zip(targets.tolist(), sources.tolist(), lengths.tolist(), strict=True):
            _call("cuMemcpyAsync", *piece, stream)
        on_error.pop_all()
    return wait


@contextlib.contextmanager
def pinned(host: Region, device: str) -> Iterator[int]:
    """Pin a region of host memory, and yield the address at which the GPU reaches it."""
    use(device)
    _call("cuMemHostRegister_v2", host.address, host.nbytes, PORTABLE_AND_MAPPED)
    try:
        yield _result("cuMemHostGetDevicePointer_v2", c_uint64, host.address, 0)
    finally:
        _try_release(device, "cuMemHostUnregister", host.address)


def export(region: Region) -> bytes:
    """A handle by which another process maps the region."""
    use(region.device)
    base, size, handle = c_uint64(), c_size_t(), _Handle()
    _call("cuMemGetAddressRange_v2", byref(base), byref(size), region.address)
    if base.value != region.address or size.value - region.nbytes >= BLOCK:
        raise TransferError("the region is part of a larger allocation, which a peer would see. Use cuda.allocate")
    _call("cuIpcGetMemHandle", byref(handle), region.address)
    return bytes(handle)


def map_exported(handle: bytes, device: str) -> int:
    """Map another process's region, and return its address here. Memory of another GPU needs peer access."""
    use(device)
    return int(_result("cuIpcOpenMemHandle_v2", c_uint64, _Handle.from_buffer_copy(handle), LAZY_PEER_ACCESS))


def unmap(address: int, device: str) -> bool:
    """Undo `map_exported`, and return whether that worked."""
    return _try_release(device, "cuIpcCloseMemHandle", address)


class _Allocation:
    def __init__(self, device: str, address: int) -> None:
        self.address = address
        weakref.finalize(self, _try_release, device, "cuMemFree_v2", address).atexit = False  # a peer may still map it


def _try_release(device: str, name: str, address: int) -> bool:
    """Make a call that frees or unmaps an address. A failure is only logged."""
    try:
        use(device)
        _call(name, address)
    except TransferError as error:
        log.warning("%s", error)
        return False
    return True


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
        for name, arguments in CALLS.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise TransferError(f"it needs an NVIDIA GPU and its driver, which does not load here ({error})") from error
    if code := library.cuInit(0):
        raise TransferError(f"it needs an NVIDIA GPU, and the driver does not start: {_explain(library, code)}")
    return library


def _explain(library: ctypes.CDLL, code: int) -> str:
    library.cuGetErrorString(code, byref(text := c_char_p()))
    return text.value.decode() if text.value else f"error {code}"


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        raise TransferError(f"{name} failed: {_explain(_driver(), code)}")


def _result(name: str, kind: Any, *arguments: object) -> Any:
    """Make a call that returns a value of this ctypes kind through its first argument, and return that value."""
    _call(name, byref(result := kind()), *arguments)
    return result.value


@functools.cache
def _context(index: int) -> int:
    return int(_result("cuDevicePrimaryCtxRetain", c_void_p, _result("cuDeviceGet", c_int, index)))


def _stream(device: str) -> int:
    use(device)
    return _high_priority_stream(index_of(device))


@functools.cache
def _high_priority_stream(index: int) -> int:
    """The one stream for copies in the current context. `index` is only the key of the cache."""
    _call("cuCtxGetStreamPriorityRange", byref(c_int()), byref(greatest := c_int()))
    return int(_result("cuStreamCreateWithPriority", c_void_p, NON_BLOCKING, greatest.value))

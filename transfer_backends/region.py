"""Host memory that any backend can register."""

import fcntl
import mmap
import os
import weakref


class Region:
    """Zeroed memory, committed as it is touched. It has no name, so it goes with its last user, even on SIGKILL."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.fd = os.memfd_create("pdserve-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, nbytes)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)  # a peer cannot resize it
        self.memory = memoryview(mmap.mmap(self.fd, nbytes))

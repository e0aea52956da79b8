"""Messages, and descriptors with them, between the launcher and the processes below it."""

import contextlib
import os
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any, Self

_MAX_BYTES = 1 << 18  # more than a socket takes
_MAX_DESCRIPTORS = 8


class Channel:
    """A message arrives whole or not at all, so any thread, or a signal handler, may send."""

    def __init__(self, end: socket.socket | int) -> None:
        self._socket = socket.socket(fileno=end) if isinstance(end, int) else end
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)  # whatever default timeout the program has set
        self.fileno, self.close = self._socket.fileno, self._socket.close

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    def peer(self) -> tuple[int, int]:
        """The process and the user at the other end."""
        pid, user, _ = struct.unpack(
            "iII", self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return pid, user

    def send(self, message: object, descriptors: Sequence[int] = ()) -> bool:
        """Return False if it cannot be sent, as when the other end is gone."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))]
        with contextlib.suppress(OSError):
            return bool(self._socket.sendmsg([pickle.dumps(message)], rights, socket.MSG_NOSIGNAL))
        return False

    def receive(self) -> Any:
        """None once the other end is gone."""
        return self.receive_with_descriptors()[0]

    def receive_with_descriptors(self) -> tuple[Any, list[int]]:
        while True:
            # A peer that left a message unread is reported once, ahead of what it had sent.
            with contextlib.suppress(ConnectionResetError):
                data, descriptors, _, _ = socket.recv_fds(self._socket, _MAX_BYTES, _MAX_DESCRIPTORS)
                break
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return pickle.loads(data) if data else None, descriptors

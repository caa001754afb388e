"""Signed control messages over ZeroMQ. Replies go back on the connection that the question came by."""

import contextlib
import logging
import os
import time

import zmq

from kvbaton.errors import KvbatonError
from kvbaton.kv_transfer.machine import Peer
from kvbaton.protocol import messages
from kvbaton.protocol.addresses import with_port
from kvbaton.protocol.routes import deployment_secret

logger = logging.getLogger(__name__)

PORTS = (15000, 17000)  # Mooncake's own range, so that one firewall rule covers both
_BATCH = 256  # messages per socket and turn, so that a flood cannot hold up deadlines or frames


class Sockets:
    """Any thread may call `wake`. All else is for one thread at a time, and never blocks but in `receive`."""

    def __init__(self, host: str, local_address: str | None = None) -> None:
        """Listens on a free port of `host`, and on `local_address` too if given."""
        self._secret = deployment_secret()
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._wake, zmq.POLLIN)
        self._dialled: dict[str, zmq.Socket[bytes]] = {}
        self._addresses: dict[zmq.Socket[bytes], str] = {}
        self._last_used: dict[str, float] = {}
        self._warned_at = float("-inf")
        self._listener = self._socket(zmq.ROUTER, ipv6=":" in host)
        try:
            port = self._listener.bind_to_random_port(f"tcp://{with_port(host, '')[:-1]}", *PORTS)
        except zmq.ZMQBaseError as error:
            self.close()
            raise KvbatonError(
                f"cannot listen on {host} ({error}); use an address of this machine"
            ) from error
        if local_address:
            self._listener.bind(local_address)
        self.address = f"tcp://{with_port(host, port)}"

    def wake(self) -> None:
        os.eventfd_write(self._wake, 1)

    def receive(self, seconds: float) -> list[tuple[Peer, messages.Message]]:
        """Waits for messages or a `wake`, for at most `seconds`."""
        received = []
        for ready, _ in self._poller.poll(int(seconds * 1000)):
            if isinstance(ready, int):
                os.eventfd_read(self._wake)
                continue
            with contextlib.suppress(zmq.Again):
                for _ in range(_BATCH):
                    parts = ready.recv_multipart(zmq.NOBLOCK)
                    peer: Peer = self._addresses.get(ready) or parts[0]
                    if isinstance(peer, str):
                        self._last_used[peer] = time.monotonic()
                    try:
                        received.append((peer, messages.decode(parts[-1], self._secret)))
                    except ValueError as error:
                        self._warn(f"Dropped a control message: {error}")
        return received

    def send(self, peer: Peer, message: messages.Message) -> None:
        """A peer that takes nothing loses the message, and the protocol's deadlines deal with that."""
        data = messages.encode(message, self._secret)
        try:
            if isinstance(peer, bytes):
                self._listener.send_multipart([peer, data], zmq.NOBLOCK)
            else:
                self._dial(peer).send(data, zmq.NOBLOCK)
        except zmq.ZMQError as error:
            self._warn(f"Could not send to {peer!r}: {error}")

    def hang_up_idle(self, seconds: float) -> None:
        for address, used in list(self._last_used.items()):
            if time.monotonic() - used > seconds:
                socket = self._dialled.pop(address)
                del self._addresses[socket], self._last_used[address]
                self._poller.unregister(socket)
                socket.close()

    def close(self) -> None:
        self._context.destroy()

    def _dial(self, address: str) -> "zmq.Socket[bytes]":
        self._last_used[address] = time.monotonic()
        if address not in self._dialled:
            socket = self._dialled[address] = self._socket(zmq.DEALER, ipv6="[" in address)
            self._addresses[socket] = address
            socket.connect(address)
        return self._dialled[address]

    def _socket(self, kind: int, ipv6: bool) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.linger = 0
        socket.ipv6 = ipv6
        socket.maxmsgsize = messages.MAX_MESSAGE_BYTES
        socket.sndhwm = 16384  # all waiting requests may renew their leases in one tick
        socket.reconnect_ivl_max = 2000
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _warn(self, text: str) -> None:
        if (now := time.monotonic()) - self._warned_at > 10:
            self._warned_at = now
            logger.warning("%s", text)

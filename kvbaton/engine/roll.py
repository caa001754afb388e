"""The roll call that makes one worker of an engine's data-parallel ranks.

Their schedulers may be on any node, and vLLM gives them no channel to each other. So at start-up each sends
its own descriptor to rank 0, which answers with the whole engine's.
"""

import logging

import msgspec
import zmq

from kvbaton.errors import KvbatonError
from kvbaton.protocol import messages
from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.messages import Enrol
from kvbaton.protocol.routes import deployment_secret

logger = logging.getLogger(__name__)

_LINGER_MILLISECONDS = 10_000
_REMINDER_MILLISECONDS = 30_000


def call_roll(address: str, rank: int, ranks: int, own: Descriptor) -> Descriptor:
    """Blocks until all have come. Loading may take any time, so it only says what it awaits."""
    secret = deployment_secret()
    with zmq.Context() as context, context.socket(zmq.DEALER if rank else zmq.ROUTER) as socket:
        socket.linger = 0
        socket.ipv6 = "[" in address
        socket.maxmsgsize = messages.MAX_MESSAGE_BYTES
        if rank:
            socket.connect(address)
            socket.send(messages.encode(Enrol("", rank, own), secret))
            return _receive(socket, secret, f"rank 0 at {address}")[1].descriptor
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            raise KvbatonError(f"cannot listen on {address} ({error}): give another --port") from error
        peers, members = {}, {0: own}
        while len(members) < ranks:
            absent = sorted(set(range(ranks)) - set(members))
            peer, message = _receive(socket, secret, f"ranks {absent} to dial {address}")
            if 0 < message.rank < ranks:
                peers[message.rank], members[message.rank] = peer, message.descriptor
        whole = _merged([members[index] for index in range(ranks)])
        socket.linger = _LINGER_MILLISECONDS
        for peer in peers.values():
            socket.send_multipart([peer, messages.encode(Enrol("", 0, whole), secret)])
        return whole


def _receive(socket: "zmq.Socket[bytes]", secret: bytes, awaited: str) -> tuple[bytes, Enrol]:
    while True:
        while not socket.poll(_REMINDER_MILLISECONDS):
            logger.warning("The data-parallel roll call still waits for %s", awaited)
        parts = socket.recv_multipart()
        try:
            if isinstance(message := messages.decode(parts[-1], secret), Enrol):
                return parts[0], message
        except ValueError as error:
            logger.warning("Dropped a message of the data-parallel roll call: %s", error)


def _merged(members: list[Descriptor]) -> Descriptor:
    first = members[0]
    for rank, member in enumerate(members):
        for field in first.compatibility.__struct_fields__:
            ours, theirs = getattr(first.compatibility, field), getattr(member.compatibility, field)
            if ours != theirs:
                raise KvbatonError(
                    f"{field} differs within the engine: {ours!r} on data-parallel rank 0 ({first.node}) and "
                    f"{theirs!r} on rank {rank} ({member.node}); give all its nodes the same model and flags"
                )
    return msgspec.structs.replace(
        first,
        endpoints=tuple(member.endpoints[0] for member in members),
        max_model_len=min(member.max_model_len for member in members),  # each fits it to its own memory
        cache_tokens=min(member.cache_tokens for member in members),
        fell_back=any(member.fell_back for member in members),
    )

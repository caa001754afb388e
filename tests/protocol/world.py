"""The four state machines of one prefill worker and several decode workers, on a network that misbehaves.

Memory is modelled by labels: a slot holds the name of what was packed into it, and a decode cache records
which label each of its rows was filled from.
"""

from collections import Counter, defaultdict

import numpy as np
import torch

from kvbaton.decode_worker.claims import Claims
from kvbaton.decode_worker.load import Load
from kvbaton.decode_worker.receiver import Receiver
from kvbaton.kernels.wire import Scales
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.planes import Shard
from kvbaton.prefill_worker.leases import Leases
from kvbaton.prefill_worker.sender import Mark, Sender
from kvbaton.protocol.descriptor import PROTOCOL_VERSION, Compatibility, Descriptor
from kvbaton.protocol.messages import Grant, Prompt
from kvbaton.protocol.transfer import DecodeParams
from tests.kv_transfer.caches import WIDTH, planes

PLANES = planes(6, layers=1)
SLOTS = Slots(count=4, size=100_000)
TIMING = Timing()
TOKENS = 400
PREFILL = "tcp://prefill:1"
BLOCKS = [np.arange(4)]
COMPATIBILITY = Compatibility(PROTOCOL_VERSION, "model", "geometry", "settings", "weights")


def descriptor(role, boot, compatibility=COMPATIBILITY):
    return Descriptor(
        role, boot, compatibility, (), True, "node", 1, "tcp", "numba", "float32", 128, 4096, 100
    )


def prompt(name):
    return Prompt(name, "", "", "")


def inverses(decode, heads):
    """Static scales that differ for every decode worker and global head."""
    return (int(decode[1:]) * 10.0 + torch.tensor(heads) + 1)[:, None].expand(-1, WIDTH)


def receiver(decode, rank, ranks, static):
    shard = Shard(planes(6, 1, torch.int8) if static else PLANES, rank, ranks)
    scales = Scales((inverses(decode, shard.heads(0)),) * 2) if static else None
    return Receiver(shard, (128, 128), SLOTS, TIMING, scales)


class Request:
    def __init__(self, name, decode):
        self.name, self.decode = name, decode
        self.offered = self.finished = self.claimed = self.loading = self.closed = False
        self.ready = 0
        self.first_ready = 0  # the first plane can be ahead of the others
        self.blocks_are_its_own = True
        self.closings = 0
        self.endings = {}  # failure by decode rank
        self.cache = defaultdict(list)  # (token, label) by (rank, plane, head)

    @property
    def succeeded(self):
        return bool(self.endings) and not any(self.endings.values())


class World:
    def __init__(self, prefill_tp=1, decode_tps=(1,), static=()):
        """The decode workers named in `static` have an int8 cache."""
        self.codecs = dict.fromkeys(static, "c8")
        self.now = 0.0
        self.senders = {
            f"p{r}": Sender(Shard(PLANES, r, prefill_tp), SLOTS, TIMING) for r in range(prefill_tp)
        }
        self.leases = Leases(descriptor("prefill", "boot"), Grant("", tuple(self.senders)), TIMING)
        self.claims = {
            f"d{d}": Claims(descriptor("decode", f"d{d}"), (), TIMING) for d in range(len(decode_tps))
        }
        self.ranks = {
            f"d{d}": {f"d{d}r{r}": receiver(f"d{d}", r, tp, f"d{d}" in static) for r in range(tp)}
            for d, tp in enumerate(decode_tps)
        }
        self.receivers = {name: one for ranks in self.ranks.values() for name, one in ranks.items()}
        self.machines = {PREFILL: self.leases, **self.senders, **self.claims, **self.receivers}
        self.requests, self.network, self.reads = {}, [], []
        self.slots = {}  # label by (sender, slot)
        self.frozen = set()  # decode ranks whose reads do not end

    def request(self, name, decode="d0"):
        self.requests[name] = Request(name, decode)
        return self.requests[name]

    # What vLLM does on prefill.

    def compute(self, request, tokens=TOKENS):
        if not self._may_compute(request):
            return
        request.ready = request.first_ready = min(TOKENS, max(request.ready + tokens, request.first_ready))
        if self.leases.schedule(request.name):
            for sender in self.senders.values():
                sender.advance(request.name, Mark(BLOCKS, TOKENS, request.ready), self.now)
        if request.ready == TOKENS:
            request.finished = True
            request.blocks_are_its_own &= self.leases.hold(request.name, self.now)

    def compute_first_plane(self, request, tokens=TOKENS):
        """The start of a step, which `compute` ends."""
        if self._may_compute(request) and self.leases.schedule(request.name):
            request.first_ready = min(TOKENS, request.first_ready + tokens)
            for sender in self.senders.values():
                sender.advance(request.name, Mark(BLOCKS, TOKENS, request.first_ready), self.now, {0})

    def _may_compute(self, request):
        if not request.offered:
            request.offered = True
            offer = (request.name, prompt(request.name), request.decode, len(BLOCKS[0]))
            request.blocks_are_its_own = self.leases.offer(*offer)
        return not request.finished

    def preempt(self, request):
        """The blocks go at once, and the ranks hear of it only at the next `step_prefill`."""
        if request.offered and not request.finished:
            self.leases.revoke(request.name, "preempted")
            request.blocks_are_its_own = False

    def step_prefill(self):
        for ending in self.leases.take_closed():
            self.requests[ending.transfer].closings += 1
            self.requests[ending.transfer].blocks_are_its_own = False
            for sender in self.senders.values():
                sender.close(ending)

    # What vLLM does on decode.

    def claim(self, request):
        if not request.claimed:
            request.claimed = True
            assert self.claims[request.decode].open(self._params(request), prompt(request.name), self.now)

    def abort(self, request, outcome="dropped"):
        if request.claimed and not request.closed:
            request.closed = True
            self.claims[request.decode].close(request.name, outcome)

    def step_decode(self):
        for request in self.requests.values():
            claims, ranks = self.claims[request.decode], self.ranks[request.decode]
            if request.claimed and not (request.closed or request.loading) and claims.answer(request.name):
                request.loading, answer = True, claims.load(request.name)
                for receiver in ranks.values():
                    if isinstance(answer, Grant):
                        order = (self._params(request), request.decode, answer, BLOCKS, 0, TOKENS - 1, TOKENS)
                        receiver.begin(Load(request.name, *order), self.now)
                    else:
                        receiver.refuse(request.name, answer)
            if len(request.endings) == len(ranks):
                self.abort(request, "done" if request.succeeded else "failed")
        for decode, claims in self.claims.items():
            for refusal in claims.take_cancelled():
                for receiver in self.ranks[decode].values():
                    receiver.cancel(refusal)
        for name, receiver in self.receivers.items():
            for ending in receiver.take_endings():
                endings = self.requests[ending.request_id].endings
                assert name not in endings, "vLLM dies of a second completion"
                endings[name] = ending.failure

    # What the threads, the network and the clock do.

    def pack(self, name):
        if pack := self.senders[name].next_pack(self.now):
            request = self.requests[pack.fetch.transfer]
            sound = request.blocks_are_its_own and all(
                piece.stop <= (request.ready if piece.plane else request.first_ready)
                for piece in pack.cut.pieces
            )
            if request.decode in self.codecs:
                for run, piece in zip(pack.cut.runs, pack.cut.pieces, strict=True):
                    used = pack.scales.inverses[run.plane][run.head : run.head + run.heads]
                    heads = range(piece.head, piece.head + piece.heads)
                    sound &= torch.equal(used, inverses(request.decode, heads))
            self.slots[name, pack.slot] = (request.name, pack.cut.pieces) if sound else "garbage"
            self.senders[name].announce(pack, name, pack.slot, (0.0, 0.0))
        return pack

    def start_read(self, name):
        if read := self.receivers[name].next_read(self.now):
            assert all((other, held.slot) != (name, read.slot) for other, held in self.reads), "slot reused"
            self.reads.append((name, read))
        return read

    def land(self, index, succeeded=True):
        name, read = self.reads.pop(index)
        frame, request = read.frame, self.requests[read.frame.transfer]
        if self.receivers[name].landed(read, succeeded, self.now):
            assert name not in request.endings, "a write after vLLM was told"
            label = (
                "right"
                if self.slots[frame.segment, frame.address] == (request.name, frame.pieces)
                else "wrong"
            )
            for piece in frame.pieces:
                for head in range(piece.head, piece.head + piece.heads):
                    request.cache[name, piece.plane, head] += [(token, label) for token in range(*piece[3:])]
        self.receivers[name].free(read)

    def collect_messages(self):
        for name, machine in self.machines.items():
            self.network += [(name, peer, message) for peer, message in machine.outbox]
            machine.outbox.clear()

    def deliver(self, index, keep=False):
        source, target, message = self.network[index] if keep else self.network.pop(index)
        self.machines[target].receive(source, message, self.now)

    def wait(self, seconds):
        self.now += seconds
        for machine in self.machines.values():
            machine.tick(self.now)

    def settle(self, seconds=0):
        """Let a sound network and both engines do all that they can, for this long."""
        for second in range(seconds + 1):
            self.wait(1 if second else 0)
            quiet = 0
            while quiet < 3:
                self.step_prefill()
                self.step_decode()
                self.collect_messages()
                moved = [len(self.network)]
                while self.network:
                    self.deliver(0)
                moved += map(self.pack, self.senders)
                moved += map(self.start_read, self.receivers)
                for index in reversed(range(len(self.reads))):
                    if self.reads[index][0] not in self.frozen:
                        self.land(index)
                        moved.append(True)
                quiet = 0 if any(moved) else quiet + 1

    def held(self):
        """Every figure that must be zero when no request is under way."""
        names = ("transfers_open", "buffer_slots_in_use")
        figures = {name: machine.report("").figures for name, machine in self.machines.items()}
        return +Counter(
            {(name, key): values.get(key, 0) for name, values in figures.items() for key in names}
        )

    def is_whole(self, request):
        """Whether each rank has each of its rows, from the right bytes, once."""
        rows, ranks = [(token, "right") for token in range(TOKENS - 1)], self.ranks[request.decode]
        expected = {
            (name, plane, head): rows
            for rank, name in enumerate(ranks)
            for plane in range(len(PLANES))
            for head in Shard(PLANES, rank, len(ranks)).heads(plane)
        }
        return {key: sorted(found) for key, found in request.cache.items()} == expected

    def _params(self, request):
        return DecodeParams(request.name, PREFILL, "boot", self.codecs.get(request.decode, "none"))


def started(world, name="r", decode="d0"):
    request = world.request(name, decode)
    world.compute(request)
    world.claim(request)
    return request

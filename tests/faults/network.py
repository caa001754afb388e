"""Hosts in network namespaces, each pair joined by a link of its own that can be slowed or cut."""

import ctypes
import os
import subprocess
from pathlib import Path

OBSERVER = "observer"  # the tests' own host, whose links are never cut
_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)
_NOBODY = "02:00:00:00:00:00"


class Network:
    """Moves the calling thread, and all that it starts from now on, out of the machine's network for good."""

    def __init__(self, hosts):
        if _LIBC.unshare(_CLONE_NEWNET):
            cause = os.strerror(ctypes.get_errno())
            raise OSError(f"cannot make a network namespace ({cause}): run `make test-faults`")
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        self.addresses = {host: f"192.0.2.{n}" for n, host in enumerate((OBSERVER, *hosts), 1)}
        self._holders = {host: _hold_namespace() for host in hosts}
        self.pids = {OBSERVER: os.getpid()} | {host: holder.pid for host, holder in self._holders.items()}
        self._cut, self._slowed = set(), set()
        for host in self.addresses:
            self._run(host, "ip link set lo up")

    def close(self):
        for holder in self._holders.values():
            holder.communicate()

    def enter(self, host):
        """The start of a command that runs on that host."""
        return ["nsenter", "--target", str(self.pids[host]), "--net"]

    def join(self, one, other):
        """Each end of the link is named for the host at its other end."""
        self._run(one, f"ip link add name {other} type veth peer name {one} netns {self.pids[other]}")
        for here, there in ((one, other), (other, one)):
            self._run(here, f"ip address add {self.addresses[here]} peer {self.addresses[there]} dev {there}")
            self._run(here, f"ip link set dev {there} up")
            # Not the machine's own choice. BBR takes a slowed link for a policer, and goes on at a quarter of
            # its rate long after `speed_up`, so a dead worker's last bytes would keep their slots that long.
            route = f"{self.addresses[there]} dev {there} src {self.addresses[here]} congctl reno"
            self._run(here, f"ip route replace {route}")

    def cut(self, one, other):
        """Packets vanish, as behind a dead switch. A link that was set down would tell both ends at once."""
        for here, there in ((one, other), (other, one)):
            self._run(here, f"ip neighbour replace {self.addresses[there]} lladdr {_NOBODY} dev {there}")
            self._cut.add((here, there))

    def mend(self):
        while self._cut:
            here, there = self._cut.pop()
            self._run(here, f"ip neighbour delete {self.addresses[there]} dev {there}")

    def slow(self, source, target, rate, burst="16k"):
        """A `burst` that holds under a millisecond of the rate keeps the link well below that rate."""
        self._run(source, f"tc qdisc replace dev {target} root tbf rate {rate} burst {burst} latency 100ms")
        self._slowed.add((source, target))

    def speed_up(self):
        while self._slowed:
            source, target = self._slowed.pop()
            self._run(source, f"tc qdisc delete dev {target} root")

    def carried(self, source, target):
        """The bytes that have arrived over a link, by the kernel's count."""
        rows = Path(f"/proc/{self.pids[target]}/net/dev").read_text().splitlines()
        return next(int(row.split()[1]) for row in rows if row.split()[0] == f"{source}:")

    def _run(self, host, command):
        subprocess.run([*self.enter(host), *command.split()], check=True)


def move_to(pid):
    """Move the calling thread into that process's network."""
    with open(f"/proc/{pid}/ns/net") as namespace:
        if _LIBC.setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(f"cannot enter the network of process {pid}: {os.strerror(ctypes.get_errno())}")


def _hold_namespace():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo && exec cat"], **pipes)
    assert holder.stdout.readline()
    return holder

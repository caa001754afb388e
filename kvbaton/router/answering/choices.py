"""Which workers a request may go to now, and the placement among them. It sends nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kvbaton.protocol.prefixes import UNKNOWN, Prompt
from kvbaton.router.formats.body import Fields
from kvbaton.router.policy.placement import Link, Pair, Worker, place_linked, place_pair, place_whole
from kvbaton.router.workers.directory import Directory
from kvbaton.router.workers.fleet import Fleet


@dataclass(frozen=True, slots=True)
class Choices:
    """Wherever a worker `began` an answer, only those with its weights may go on with it."""

    fleet: Fleet
    directory: Directory
    splits: bool

    def can_serve(self, began: Worker | None = None, without: Collection[str] = ()) -> bool:
        return self._suffice([worker for worker in self._peers(began) if worker.id not in without])

    def candidates(
        self, fields: Fields, prompt: Prompt = UNKNOWN, began: Worker | None = None
    ) -> list[Worker]:
        """The ranks in rotation. Where only some have the model that is asked for, those."""
        workers = self._peers(began, prompt)
        named = self.directory.named(fields, workers)
        return named if 0 < len(named) < len(workers) and self._suffice(named) else workers

    def pair(
        self, workers: list[Worker], suspects: Sequence[str], link: Link | None, warm: Worker | None
    ) -> Pair | None:
        """A `warm` prefill rank has just computed the prompt, whether or not the index knows of that."""
        links = self.fleet.links
        pair = place_pair(workers, suspects, link)
        if pair and links and links.is_cut(pair):
            # With no other way to serve the request, the link may as well be tried.
            last_resort = None if self.whole(workers) else pair
            pair = place_linked(workers, suspects, links.is_cut) or last_resort
        if pair and warm and warm.id not in suspects and self.fleet.is_trusted(warm):
            same = (worker for worker in workers if (worker.id, worker.rank) == (warm.id, warm.rank))
            again = place_pair([*same, pair.decode])
            return again if again and not links.is_cut(again) else pair
        return pair

    def whole(self, workers: list[Worker], suspects: Sequence[str] = ()) -> Worker | None:
        if not self.splits:
            workers = [worker for worker in workers if worker.descriptor.role == "decode"]
        elif self.fleet.is_deterministic():
            return None  # not even on a worker that was started without it
        return place_whole(workers, suspects)

    def why_no_pair(self, workers: list[Worker]) -> str:
        cut = place_pair(workers)
        return f"{cut.decode.id} cannot reach {cut.prefill.id}" if cut else self.fleet.why_no_pair()

    def why_not_whole(self, workers: list[Worker]) -> str:
        """A sentence on those that cannot run a request whole, if there are any."""
        if self.fleet.is_deterministic():
            return " Deterministic workers serve only by hand-over, since running whole gives other numbers."
        lacks = {"decode": "cannot prefill", "prefill": "cannot decode"}
        unable = {w.descriptor.role: w for w in workers if not w.descriptor.runs_whole}
        said = " and ".join(f"{worker.id} {lacks[role]}" for role, worker in unable.items())
        return said and f" With their engines' settings, {said}."

    def _peers(self, began: Worker | None, prompt: Prompt = UNKNOWN) -> list[Worker]:
        workers = self.fleet.snapshot(prompt)
        if began is None:
            return workers
        weights = began.descriptor.compatibility.weights
        return [w for w in workers if (w.model, w.descriptor.compatibility.weights) == (began.model, weights)]

    def _suffice(self, workers: list[Worker]) -> bool:
        return (self.splits and place_pair(workers) is not None) or self.whole(workers) is not None

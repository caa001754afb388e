"""Each operator costs the host a launch, so planes that a frame treats alike are stacked and done at once."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from kvbaton.kernels.wire import GROUP, Encoding, Lines, Run, run_bytes


@dataclass
class Batch:
    """`runs` are the first plane's, and adjoin. Each further plane has the same, `spacing` bytes on."""

    runs: list[Run]
    planes: list[int]
    spacing: int = 0


def batches(runs: Sequence[Run], kinds: Sequence[Hashable]) -> list[Batch]:
    """Planes can share a batch if they have equal `kinds`."""
    found: list[Batch] = []
    latest: dict[Hashable, Batch] = {}
    for strip in _strips(runs):
        plane, offset = strip[0].plane, strip[0].offset
        key = (kinds[plane], *(run._replace(plane=0, offset=run.offset - offset) for run in strip))
        if batch := latest.get(key):
            distance = offset - batch.runs[0].offset
            spacing = batch.spacing if len(batch.planes) > 1 else distance
            if distance == spacing * len(batch.planes) >= 0:
                batch.planes.append(plane)
                batch.spacing = spacing
                continue
        latest[key] = Batch(strip, [plane])
        found.append(latest[key])
    return found


def segments(run: Run, lines: Lines, width: int) -> Iterator[Run]:
    """The run in at most three parts, each with tiles of one size: whole groups, and the ends of others.

    A part's extent is the tokens that packing it reads.
    """
    first = min(run.stop, run.start + -run.start % GROUP)
    last = max(first, run.stop - run.stop % GROUP)
    offset = run.offset
    for start, stop in ((run.start, first), (first, last), (last, run.stop)):
        if start < stop:
            low, high = start, stop
            if run.encoding == Encoding.C8 and lines == Lines.CHANNEL:
                low = max(run.extent_start, start - start % GROUP)
                high = min(run.extent_stop, stop + -stop % GROUP)
            part = run._replace(start=start, stop=stop, extent_start=low, extent_stop=high, offset=offset)
            yield part
            offset += run_bytes(part, lines, width)


def _strips(runs: Sequence[Run]) -> list[list[Run]]:
    strips: list[list[Run]] = []
    for run in runs:
        if strips and _adjoin(strips[-1][-1], run):
            strips[-1].append(run)
        else:
            strips.append([run])
    return strips


def _adjoin(before: Run, run: Run) -> bool:
    ours, theirs = ((one.plane, one.head, one.heads, one.dtype) for one in (before, run))
    return (
        ours == theirs and before.stop == run.start and Encoding.ZERO not in (before.encoding, run.encoding)
    )

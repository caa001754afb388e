"""The host's side of the Triton kernels: one upload for a frame, and one launch for each form of plane."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvbaton.kernels.device import DeviceKernels, Inverses
from kvbaton.kernels.triton import tiles
from kvbaton.kernels.triton.table import Form, Record, form_of
from kvbaton.kernels.wire import DTYPES, GROUP, Blocks, Encoding, Lines, Pages, Run

# A fused multiply-add rounds once where the reference rounds twice.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_STATUS = np.zeros(2, dtype=np.int64)
_FIELDS = len(Record._fields)


class TritonKernels(DeviceKernels):
    name = "triton"

    def __init__(self, planes: Sequence[Pages]) -> None:
        super().__init__(planes, torch.get_device_module(planes[0].view.device))
        forms = [form_of(pages) for pages in planes]
        self._forms: list[Form] = list(dict.fromkeys(forms))
        # By plane: its form's index, its address, and the bytes from one head to the next.
        self._places = [
            (self._forms.index(form), pages.view.data_ptr(), form.head_stride * pages.view.itemsize)
            for form, pages in zip(forms, planes, strict=True)
        ]

    def _pack(self, runs: list[Run], blocks: Blocks, wire: torch.Tensor, inverses: Inverses) -> torch.Tensor:
        launches: dict[tuple[int, ...], list[Record]] = defaultdict(list)
        for run in runs:
            inverse = inverses[run.plane] if run.encoding == Encoding.STATIC else None
            dtypes = (int(run.dtype), 0 if inverse is None else DTYPES.index(inverse.dtype))
            self._add(launches[self._places[run.plane][0], *dtypes], run, wire, inverse, packing=True)
        return self._launch(tiles.pack, launches, blocks)[: len(_STATUS)]

    def _unpack(self, runs: list[Run], blocks: Blocks, wire: torch.Tensor) -> None:
        launches: dict[tuple[int, ...], list[Record]] = defaultdict(list)
        for run in runs:
            self._add(launches[self._places[run.plane][:1]], run, wire, None, packing=False)
        self._launch(tiles.unpack, launches, blocks)

    def _add(
        self, records: list[Record], run: Run, wire: torch.Tensor, inverse: torch.Tensor | None, packing: bool
    ) -> None:
        plane, (_, address, head_bytes) = self._geometry[run.plane], self._places[run.plane]
        read, sizes = (run.start, run.stop), (plane.width * DTYPES[run.dtype].itemsize, 0)
        if run.encoding == Encoding.C8 and plane.lines == Lines.TOKEN:
            sizes = (plane.width + 4, 0)
        elif run.encoding == Encoding.C8:
            sizes = (plane.width, 8 * plane.width)
            if packing:
                read = (max(run.extent_start, 0), min(run.extent_stop, run.stop + GROUP))
        records.append(
            Record(
                address + run.head * head_bytes,
                0 if inverse is None else inverse.data_ptr() + run.head * plane.width * inverse.itemsize,
                0 if run.encoding == Encoding.ZERO else wire.data_ptr() + run.offset,
                plane.lines,
                run.encoding,
                run.heads,
                run.start,
                run.stop,
                *read,
                *sizes,
                records[-1].first_tile + _tiles(records[-1]) if records else 0,
            )
        )

    def _launch(
        self, kernel: Any, launches: dict[tuple[int, ...], list[Record]], blocks: Blocks
    ) -> torch.Tensor:
        """`launches` is keyed by a form's index and the kernel's other constants. Gives the table."""
        records = [record for some in launches.values() for record in some]
        fields = np.fromiter(itertools.chain.from_iterable(records), np.int64, len(records) * _FIELDS)
        places = len(_STATUS) + _FIELDS * np.arange(len(records))
        owners = np.repeat(places, [_tiles(record) for record in records])
        table = self._upload(np.concatenate([_STATUS, fields, owners, blocks], dtype=np.int64))
        owners_at, blocks_at = len(_STATUS) + len(fields), len(table) - len(blocks)
        for (index, *constants), some in launches.items():
            form, count = self._forms[index], some[-1].first_tile + _tiles(some[-1])
            kernel[count, form.parts](table, owners_at, blocks_at, form, *constants, **OPTIONS)
            owners_at += count
        return table


def _tiles(record: Record) -> int:
    return int(record.heads * ((record.stop - 1) // GROUP - record.start // GROUP + 1))

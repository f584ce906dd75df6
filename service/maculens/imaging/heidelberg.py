"""Heidelberg Engineering's raw `.vol` exports, parsed in memory by eyepy's definitions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from maculens.errors import UnsupportedEncoding
from maculens.imaging.faults import decoding
from maculens.imaging.header import Exclusion, Header, Laterality
from maculens.imaging.samples import picture_of
from maculens.imaging.source import Limits, Picture, Source

HEADER_BYTES = 2048
CIRCLE = 2  # a scan pattern
CUP_MM = 0.05  # no macula's surface lies this far below Bruch's membrane
_SIDES: dict[str, Laterality] = {"OS": "L", "OD": "R"}


def open_vol(data: bytes, limits: Limits) -> Source:
    try:
        from construct import Struct
        from eyepy.core.utils import from_vol_intensity
        from eyepy.io.he.vol_reader import bscan_format, vol_format
    except ImportError:
        raise UnsupportedEncoding(
            "Heidelberg .vol files need the 'heidelberg' extra. Install it, or export DICOM."
        ) from None

    with decoding(limits):
        # The whole format would copy every B-scan before any limit could be checked.
        names = [field.name for field in vol_format.subcons]
        head = Struct(*vol_format.subcons[: names.index("patient_id") + 1]).parse(
            data[:HEADER_BYTES]
        )
        width, height, count = head.size_x, head.size_y, head.n_bscans
        limits.check_pixels(width, height, count)
        start = HEADER_BYTES + head.size_x_slo * head.size_y_slo
        stride = head.bscan_hdr_size + 4 * width * height
        if min(width, height, count) < 1 or len(data) < start + count * stride:
            raise EOFError
        if (held := (len(data) - start) // stride) > count:
            limits.check_pixels(width, height, count := held)

        def b_scan(index: int) -> Any:
            block = data[start + index * stride : start + (index + 1) * stride]
            return bscan_format.parse(block, size_x=width, size_y=height)

        of_disc = head.scan_pattern == CIRCLE or _dips(b_scan(count // 2), head.scale_y)

    def frames() -> Iterator[Picture]:
        for index in range(count):
            with decoding(limits), np.errstate(invalid="ignore"):
                levels = np.nan_to_num(b_scan(index).data).clip(min=0)
                yield picture_of(from_vol_intensity(levels))

    patient = head.patient_id.strip()
    header = Header(
        identity={"PatientID": patient} if patient else {},
        modality="oct",
        exclusion=Exclusion("not_assessed", "It is a scan of the optic disc.") if of_disc else None,
        sides=(_SIDES.get(head.scan_position.strip()),),
        frames=count,
    )
    return Source((data,), width, height, count, frames, 4 * width * height, header)


def _dips(b_scan: Any, millimetres: float) -> bool:
    """Whether the scanner's own segmentation shows the cup of the disc in the middle."""
    layers = b_scan.layer_segmentations.astype(np.float64)
    if len(layers) < 2:
        return False
    surface, membrane = np.array_split(layers[:2], 3, axis=1)[1]
    depths = (surface - membrane)[np.maximum(surface, membrane) < len(b_scan.data)]
    return bool((depths * millimetres > CUP_MM).sum() > 3)

"""Volumes that are not one file each: in several instances, or two eyes' in one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress

from maculens.imaging.header import Header, Laterality
from maculens.imaging.source import Limits, Picture, Source


def volume_groups(headers: Sequence[Header]) -> list[list[int]]:
    """The places of the instances that are read together, each group in its B-scans' order.

    An OCT series may hold one volume in many instances (PS3.3 C.8.17.16.3). It holds several
    only where multi-frame instances claim the same places in the stack.
    """
    series: dict[object, list[int]] = defaultdict(list)
    for place, header in enumerate(headers):
        is_part = header.modality == "oct" and header.series_uid and len(header.sides) == 1
        readable = is_part and not (header.exclusion or header.own)
        series[(header.series_uid, header.sides) if readable else place].append(place)
    groups = []
    for places in series.values():
        parts = [headers[place] for place in places]
        taken = [position for part in parts for position in part.positions]
        if len(set(taken)) < len(taken) and all(part.frames > 1 for part in parts):
            groups += [[place] for place in places]
        else:
            placed = all(part.positions for part in parts)
            groups.append(sorted(places, key=lambda n: _order(headers[n], placed=placed)))
    return groups


def _order(header: Header, *, placed: bool) -> tuple[float, float, str]:
    return min(header.positions) if placed else 0, header.number, header.instance_uid


def joined(sources: Sequence[Source], limits: Limits) -> Source:
    if len(sources) == 1:
        return sources[0]
    count, largest = (
        sum(each.count for each in sources),
        max(sources, key=lambda s: s.decoded_pixels),
    )
    limits.check_pixels(largest.width, largest.height, count)
    return replace(
        sources[0],
        parts=tuple(part for each in sources for part in each.parts),
        count=count,
        frames=lambda: chain.from_iterable(each.frames() for each in sources),
        decoded_pixels=largest.decoded_pixels,
    )


def by_eye(source: Source) -> list[Source]:
    sides = source.header.sides
    if len(sides) == 1:
        return [source]
    each = [*sides, *[None] * source.count][: source.count]

    def of_eye(side: Laterality | None) -> Source:
        def frames() -> Iterator[Picture]:
            return compress(source.frames(), (own == side for own in each))

        header = replace(source.header, sides=(side,))
        return replace(source, count=each.count(side), frames=frames, header=header)

    return [*map(of_eye, dict.fromkeys(each))]

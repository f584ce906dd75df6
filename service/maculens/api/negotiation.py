"""Choosing a reply's media type."""

import re

from starlette.requests import Request

from maculens.errors import NotAcceptable

JSON, DICOM, FHIR, PDF = (f"application/{name}" for name in ("json", "dicom", "fhir+json", "pdf"))


def preferred(request: Request, *offered: str) -> str:
    """The offered type that `Accept` weighs highest. One that it names beats one under a star."""
    weights = {}
    for entry in (request.headers.get("accept") or "*/*").lower().split(","):
        weight = re.search(r";\s*q=([01]?(\.\d+)|[01])", entry)
        weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0

    def rank(media_type: str) -> tuple[float, bool]:
        starred = weights.get("application/*", weights.get("*/*", 0))
        return weights.get(media_type, starred), media_type in weights

    if rank(best := max(offered, key=rank))[0] == 0:
        raise NotAcceptable(f"This route answers in {', '.join(offered)}. Change Accept.")
    return best


async def answers_in_json(request: Request) -> None:
    preferred(request, JSON)

"""Choosing a reply's media type."""

import re

from starlette.requests import Request


def preferred(request: Request, *offered: str) -> str:
    """The offered type that `Accept` weighs highest, and the first if it names none."""
    weights = {}
    for entry in request.headers.get("accept", "").lower().split(","):
        weight = re.search(r";\s*q=([01](\.\d*)?)", entry)
        weights[entry.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
    return max(offered, key=lambda media_type: weights.get(media_type, 0))

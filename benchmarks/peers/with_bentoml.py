"""Usage: python -m bentoml serve with_bentoml:Retina --host 127.0.0.1 --port PORT"""

from pathlib import Path
from typing import Any

import bentoml

from handlers import WORKERS, open_handler


@bentoml.service(
    workers=WORKERS,
    traffic={"timeout": 120},
    logging={"access": {"enabled": False}},
    metrics={"enabled": False},
)
class Retina:
    def __init__(self) -> None:
        self.handler = open_handler()

    @bentoml.api
    def analyze(self, file: Path) -> dict[str, Any]:
        return self.handler(file.read_bytes())

"""Usage: python with_litserve.py PORT"""

import os
import sys
from collections.abc import Callable
from typing import Any

import litserve
from fastapi import Request

from handlers import WORKERS, open_handler


class Api(litserve.LitAPI):
    handler: Callable[[bytes], dict[str, Any]]

    def setup(self, device: str) -> None:
        self.handler = open_handler()

    def decode_request(self, request: Request) -> bytes:
        return request["file"].file.read()

    def predict(self, data: bytes) -> dict[str, Any]:
        return self.handler(data)


if __name__ == "__main__":
    server = litserve.LitServer(
        Api(api_path="/analyze"),
        accelerator="cpu",  # the handler chooses its own device
        workers_per_device=WORKERS,
        fast_queue=os.environ.get("PEER_FAST_QUEUE") == "1",
    )
    server.run("127.0.0.1", int(sys.argv[1]), log_level="warning", generate_client_file=False)

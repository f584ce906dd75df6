"""The service at ten times its capacity, and its memory over 10,000 varied requests.

Usage: python benchmarks/endurance.py FOLDER_OF_JPEGS
"""

import asyncio
import io
import random
import sys
import time
from collections import deque
from functools import partial
from itertools import cycle
from pathlib import Path

import uvloop
from PIL import Image

from clients import Connection, Tally, closed_loop, exchange, request
from maculens.bundle.runtime import usable_cores
from served import Server, answered, serve

SECONDS = 15
QUERIES = ("", "", "", "?maps=overlay", "?maps=none", "?passes=1000&histograms=true")


async def flood(server: Server, files: list[bytes], rate: float) -> tuple[Tally, Tally]:
    """Requests arrive at a fixed rate, whatever becomes of them. A probe asks all the while."""
    messages = cycle([request(server.route, file) for file in files])
    replies, probes = Tally(SECONDS), Tally(SECONDS)
    idle: deque[Connection] = deque()
    start = time.perf_counter()

    async def send(message: bytes, tally: Tally) -> None:
        while idle and (idle[-1][0].at_eof() or idle[-1][1].is_closing()):
            idle.pop()[1].close()
        connection = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", server.port)
        outcome = await exchange(connection, message)
        idle.append(connection)
        if 3 < time.perf_counter() - start <= 3 + SECONDS:  # once the queue has filled
            tally.add(*outcome)

    async with asyncio.TaskGroup() as group:
        sent = 0
        while (elapsed := time.perf_counter() - start) < 3 + SECONDS:
            for _ in range(sent, sent := int(elapsed * rate)):
                group.create_task(send(next(messages), replies))
            if random.random() < 0.1:
                group.create_task(send(request("/health/ready"), probes))
            await asyncio.sleep(0.01)
    return replies, probes


def variations(files: list[bytes]) -> list[bytes]:
    """Other sizes and formats, some cut short."""
    rng, messages = random.Random(0), []
    for index in range(200):
        image, saved = Image.open(io.BytesIO(rng.choice(files))), io.BytesIO()
        format = rng.choice(("JPEG", "JPEG", "JPEG", "PNG", "TIFF", "BMP"))
        image.thumbnail([rng.randint(400, 3000 if format == "JPEG" else 1200)] * 2)
        image.save(saved, format, compress_level=1)
        data = saved.getvalue()[: 5000 if index % 20 == 0 else None]
        query = "?explain=true" if index % 50 == 1 else rng.choice(QUERIES)
        messages.append(request(f"/v1/analyze{query}", data))
    return messages


async def soak(server: Server, messages: list[bytes]) -> None:
    upcoming, tally, sizes = cycle(messages), Tally(1), []

    async def client(count: int) -> None:
        connection = await asyncio.open_connection("127.0.0.1", server.port)
        for _ in range(count):
            tally.add(*await exchange(connection, next(upcoming)))
            if connection[1].is_closing():
                connection = await asyncio.open_connection("127.0.0.1", server.port)
        connection[1].close()

    for _ in range(10):
        await asyncio.gather(*(client(250) for _ in range(4)))
        sizes.append(round(server.megabytes()))
    print(f"MB after each 1,000 requests: {sizes}; replies: {dict(tally.statuses)}")


def main(folder: Path) -> None:
    with serve() as server:
        images = answered(folder, server)
        busy = partial(closed_loop, [server], images["fundus"], 4 * usable_cores(), 10)
        peak = busy().rate()
        own = time.process_time()
        replies, probes = uvloop.run(flood(server, images["fundus"], 10 * peak))
        own = (time.process_time() - own) / (3 + SECONDS) / usable_cores()
        peak = (peak + busy().rate()) / 2  # around the flood, in case the machine drifts
        print(f"Peak {peak:.1f} a second. At ten times that, replies: {dict(replies.statuses)}")
        print(f"Answered: {replies.rate():.1f} a second, {replies.rate() / peak:.0%} of the peak")
        print(f"The sender took {own:.0%} of the cores")
        print(f"503 after {replies.ms(50, 503):.1f} ms, 99% within {replies.ms(99, 503):.0f} ms")
        print(f"Slowest probe: {probes.ms(100):.0f} ms")
        print(f"Most memory: {server.megabytes('VmHWM'):.0f} MB")
    with serve() as server:
        uvloop.run(soak(server, variations([file for each in images.values() for file in each])))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

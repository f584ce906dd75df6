"""`maculens serve`: uvicorn, with as many worker processes as the cores can use."""

import logging.config
import math
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.shared_memory import SharedMemory

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maculens import allocator
from maculens.api.app import create_app
from maculens.api.connections import Connection
from maculens.api.ledger import Ledger, shape_of
from maculens.api.metrics import counters
from maculens.api.service import Shared
from maculens.audit import LOGGING, keep_warnings_quiet, logger
from maculens.bundle.folders import bundle_names
from maculens.bundle.runtime import GPU_BUILD, installed_builds, usable_cores
from maculens.errors import DeviceError, MaculensError
from maculens.settings import Settings

_SHARED = "MACULENS_WORKERS_SHARE"


def worker_count(settings: Settings) -> int:
    """One for each core, since threads wait for each other. A GPU's memory holds fewer."""
    on_gpu = settings.device != "cpu" and GPU_BUILD in installed_builds()
    return settings.workers or max((settings.threads or usable_cores()) // (1 + on_gpu), 1)


def serve(settings: Settings) -> None:
    workers = worker_count(settings)
    logging.config.dictConfig(LOGGING)

    def run(app: ASGIApp | str) -> None:
        uvicorn.run(
            app,
            factory=isinstance(app, str),
            host=settings.host,
            port=settings.port,
            workers=workers,
            http=Connection,
            access_log=False,  # it would record URLs, and callers put patients' names in those
            log_config=LOGGING,
            timeout_worker_healthcheck=60,
        )

    if workers == 1:
        return run(_opened(settings, None))
    names = bundle_names(settings.models)
    # Its last byte says that a worker could not start.
    memory = SharedMemory(create=True, size=8 * math.prod(shape_of(counters(names), workers)) + 1)
    assert memory.buf is not None
    flags = settings.model_dump(include={"host", "models", "device"}, exclude_none=True)
    os.environ.update({f"MACULENS_{name.upper()}": str(value) for name, value in flags.items()})
    os.environ[_SHARED] = f"{workers} {memory.name}"
    try:
        run(f"{__name__}:worker")
        if memory.buf[-1]:
            raise DeviceError("A worker could not start. The log says why.")
    finally:
        memory.unlink()


def worker() -> ASGIApp:
    """uvicorn calls this in each worker process."""
    keep_warnings_quiet()
    workers, name = os.environ[_SHARED].split()
    memory, parent = SharedMemory(name), multiprocessing.parent_process()
    assert memory.buf is not None and parent and parent.pid

    def outlive_nobody(_: SharedMemory) -> None:  # it also keeps the memory open
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=outlive_nobody, args=(memory,), daemon=True).start()
    try:
        return _opened(Settings(), Shared(memory.buf, int(workers)))
    except MaculensError as error:  # it would be started again for ever
        logger.error("%s", error)
        memory.buf[-1] = 1
        os.kill(parent.pid, signal.SIGTERM)
        sys.exit(1)


def _opened(settings: Settings, shared: Shared | None) -> ASGIApp:
    allocator.keep_little()
    app = create_app(settings, shared)
    Connection.service = app.state.service
    for gap in app.state.service.analyzer.gaps:
        logger.warning(gap)
    return _balanced(app, app.state.service.ledger) if shared else app


def _balanced(app: ASGIApp, ledger: Ledger) -> ASGIApp:
    """A connection stays with the worker that accepted it. A busier one sends its clients away."""

    async def balanced(scope: Scope, receive: Receive, send: Send) -> None:
        async def closing_if_busier(message: Message) -> None:
            # A refusal is as quick here as anywhere, and a new connection would double its cost.
            if message["type"] == "http.response.start" and message["status"] != 503:
                own, least = ledger.own("requests"), min(ledger.each("requests"))
                if own > 1.5 * least:
                    message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        await app(scope, receive, closing_if_busier)

    return balanced

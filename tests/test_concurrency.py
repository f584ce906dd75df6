"""Many callers at once: each gets the answer that it would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skimage.data
from PIL import Image

from generated import encoded
from maculens import Analyzer
from maculens.bundle.batching import Batcher
from maculens.bundle.runtime import Runtime
from maculens.parallel import Crew
from processes import eventually


def test_a_batch_gives_each_caller_its_own_answer(repository):
    graph, runtime = (repository / "models" / "oct" / "trunk.onnx").read_bytes(), Runtime("cpu")
    alone, sizes, release = runtime.open(graph), [], threading.Event()

    def recorded(size):
        session = runtime.open(graph, rows=size)
        assert session.rows == size

        def run(tensors):
            sizes.append(size)
            assert release.wait(30)
            return session.run(tensors)

        return run

    batcher = Batcher({size: recorded(size) for size in (1, 4)})
    images = np.random.default_rng(0).integers(0, 256, (6, 1, 320, 384, 1), np.uint8)
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(batcher.run, {"pixels": images[0]})]
        eventually(lambda: sizes)  # the first caller has not waited for company
        answers += [pool.submit(batcher.run, {"pixels": pixels}) for pixels in images[1:]]
        eventually(lambda: batcher._calls.qsize() == 5)
        release.set()
    assert sizes == [1, 4, 1]
    for pixels, answer in zip(images, answers, strict=True):
        for name, expected in alone.run({"pixels": pixels}).items():
            np.testing.assert_allclose(answer.result()[name], expected, atol=1e-4)


def test_a_failed_batch_fails_its_callers_and_no_later_ones():
    batcher = Batcher({1: lambda tensors: {"y": tensors["x"] + 1}})
    with pytest.raises(KeyError):
        batcher.run({"z": np.ones(1)})
    assert batcher.run({"x": np.ones(1)})["y"] == 2


def test_a_busy_analyzer_answers_as_an_idle_one():
    analyzer, retina = Analyzer(device="cpu", threads=2), Image.fromarray(skimage.data.retina())
    files = [encoded(retina.rotate(angle), "JPEG") for angle in range(6)]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(analyzer.analyze, files)] == [*map(analyzer.analyze, files)]


def test_a_crew_keeps_the_order_and_runs_only_a_little_ahead():
    items = iter(range(1000))
    results = Crew(2, "test").map(lambda item: -item, items)
    assert [next(results) for _ in range(3)] == [0, -1, -2]
    assert next(items) < 10

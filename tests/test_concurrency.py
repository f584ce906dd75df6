"""Many callers at once: each gets the answer that it would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import skimage.data
from PIL import Image

from generated import encoded
from maculens import Analyzer
from maculens.api.ledger import Ledger, SharedBudget
from maculens.parallel import Budget, OrderedPool


@pytest.mark.parametrize("budget", [Budget(100), SharedBudget(Ledger(()), 100)])
def test_large_pictures_are_decoded_in_turn_and_small_ones_never_wait(budget):
    second = threading.Event()

    def take():
        with budget.taking(60):
            second.set()

    with budget.taking(500):
        threading.Thread(target=take).start()
        with budget.taking(2):
            assert not second.wait(0.2)
    assert second.wait(30)


def test_a_file_is_admitted_by_its_decoded_size(models):
    analyzer, asked = Analyzer(models), []
    analyzer.memory = SimpleNamespace(taking=lambda size: asked.append(size) or nullcontext())
    tiny_file = encoded(Image.new("RGB", (3000, 3000), "red"), "WEBP", lossless=True)
    analyzer.analyze(tiny_file)
    assert len(tiny_file) < 1000 < 3 * 3000 * 3000 < asked[0]


def test_a_busy_analyzer_answers_as_an_idle_one():
    analyzer, retina = Analyzer(device="cpu", threads=2), Image.fromarray(skimage.data.retina())
    files = [encoded(retina.rotate(angle), "JPEG") for angle in range(6)]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(analyzer.analyze, files)] == [*map(analyzer.analyze, files)]


def test_a_pool_keeps_the_order_and_runs_only_a_little_ahead():
    items = iter(range(1000))
    results = OrderedPool(2, "test").map(lambda item: -item, items)
    assert [next(results) for _ in range(3)] == [0, -1, -2]
    assert next(items) < 10

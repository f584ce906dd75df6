from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from hypothesis import settings

from archives import archive
from handmade import write_bundle
from maculens import Analyzer
from maculens.api.app import create_app
from maculens.settings import Settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shared(repository):
    folder = repository.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the real images in ../shared")
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for modality in ("fundus", "oct"):
        write_bundle(folder / modality, modality)
    return folder


@pytest.fixture(scope="session")
def analyzer(models):
    return Analyzer(models)


@pytest.fixture(scope="session")
def shipped():
    return Analyzer()


@pytest.fixture
def make_client(models):
    return lambda **changes: TestClient(create_app(Settings(**{"models": models, **changes})))


@pytest.fixture
def pacs():
    with archive() as server:
        yield server


@pytest.fixture
def client(make_client):
    return make_client()

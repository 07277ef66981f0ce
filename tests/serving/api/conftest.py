import asyncio
import types

import pytest
import uvicorn.server

from tests.serving.api.scripted import Worker, deploy


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def quick_shutdown(monkeypatch):
    """Uvicorn pauses twice for 0.1 s as it stops, which is longer than most of these tests take."""
    hurried = vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)}
    monkeypatch.setattr(uvicorn.server, "asyncio", types.SimpleNamespace(**hurried))


@pytest.fixture
async def served(caplog):
    async with deploy() as deployment:
        yield deployment
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
async def roomy(caplog):
    """The same, with a context that holds tools."""
    async with deploy(Worker("prefill", 2**20), Worker("decode", 2**20)) as deployment:
        yield deployment
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]

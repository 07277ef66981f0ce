import pytest

from tests.serving.api.scripted import Worker, deploy


@pytest.fixture
def anyio_backend():
    return "asyncio"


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

import pytest

from tests.serving.api.scripted import deploy


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def served(caplog):
    async with deploy() as deployment:
        yield deployment
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]

import pytest

from serving.engine.hosts import COMMANDS
from serving.scheduler.commands import Command, Pull, Source


@pytest.mark.parametrize("kind", Command.__subclasses__(), ids=lambda kind: kind.__name__)
def test_a_follower_knows_every_kind_of_command(kind):
    with pytest.raises(ValueError, match="validation error"):
        COMMANDS.decode(f"{kind.__name__} null".encode())


def test_a_pull_reaches_a_follower_unchanged():
    pull = Pull(7, num_pages=4, source=Source("address", "worker"), rank=1, seconds=2.5)
    assert COMMANDS.decode(COMMANDS.encode(pull)) == pull

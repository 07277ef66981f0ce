"""How parcels of pages get from prefill's pool to decode's.

`socket_transport` is for separate meshes, and `collective_transport` for a shared one. The
schedulers cannot tell the two apart. Every method is called on the executor's thread.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from kvstore.commit import CommitPrograms
from kvstore.pool import Arrays
from serving.scheduler.commands import Export, Pull, Source


class Exporter(Protocol):
    """Prefill's end."""

    sources: tuple[Source, ...]  # Where decode is to pull from, by `Export.rank`.

    def warm_up(self) -> None: ...

    def export(self, command: Export) -> None: ...

    def withdraw(self, parcel: int) -> None: ...


class Importer(Protocol):
    """Decode's end."""

    parcel_sizes: Sequence[int]
    programs: CommitPrograms  # They take parcels in the form that `take` gives.

    def pull(self, command: Pull) -> Future[bool] | bool:
        """Stages a parcel, and gives whether it came."""

    def take(self, parcel: int, rank: int, pages: int) -> Arrays:
        """Removes a parcel of that many pages from staging, to be committed on `rank`."""

    def drop(self, parcel: int) -> None:
        """Removes a parcel from staging, if it is there."""

    def placeholder(self, pages: int) -> Arrays:
        """Something in the form of a staged parcel, to compile the programs with."""

"""Parcels between two pools on one mesh. They never leave the devices."""

from collections.abc import Sequence

from kvstore import parcels
from kvstore.collective import collective_programs
from kvstore.pool import Arrays, DevicePool
from serving.protocol.messages import LOCAL
from serving.scheduler.commands import Export, Pull, Source


class CollectiveTransport:
    """It is both prefill's `Exporter` and decode's `Importer`.

    Only commands add or remove parcels, and no clock does. So on several hosts every host has the
    same parcels at every command, and all enter the same collectives.
    """

    def __init__(self, prefill_pool: DevicePool) -> None:
        layout = prefill_pool.layout
        self.sources: tuple[Source, ...] = (Source(address=LOCAL, worker=LOCAL),)
        self.parcel_sizes: Sequence[int] = parcels.SIZES
        self.programs = collective_programs(layout, prefill_pool.split, prefill_pool.mesh)
        self._prefill_pool = prefill_pool
        self._exported: dict[int, Arrays] = {}
        self._staged: dict[int, Arrays] = {}

    @property
    def num_parcels(self) -> int:
        return len(self._exported) + len(self._staged)

    def warm_up(self) -> None:
        """An export runs only the pool's own `read`."""

    def export(self, command: Export) -> None:
        self._exported[command.parcel] = self._prefill_pool.read(command.slots)

    def withdraw(self, parcel: int) -> None:
        self._exported.pop(parcel, None)

    def pull(self, command: Pull) -> bool:
        """Nothing moves yet: the collective is part of the commit."""
        if command.parcel not in self._exported:
            return False
        self._staged[command.parcel] = self._exported.pop(command.parcel)
        return True

    def take(self, parcel: int, rank: int, pages: int) -> Arrays:
        return self._staged.pop(parcel)

    def drop(self, parcel: int) -> None:
        self._staged.pop(parcel, None)

    def placeholder(self, pages: int) -> Arrays:
        return self._prefill_pool.read([0] * pages)

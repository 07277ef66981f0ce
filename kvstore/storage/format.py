"""What a stored page is called, and what its object holds.

    body      every array of the page, with all of its layers, whatever mesh wrote it
    trailer   a CRC, and then JSON: the format's version, the object's name, its stamp, its lineage

The trailer comes last so that one small read also shows whether the object has its whole body. The
body has no CRC: the page's own checksums are in it, and the device checks them.
"""

import hashlib
import re
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import TypeAdapter

from kvstore.lineage import Lineage

VERSION = 1
CRC_BYTES = 4
TRAILER_BYTES = 4096  # What a trailer is counted as.

_HASH = "[0-9a-f]{32}"
# Every version must keep this form, so that it can count and evict the pages of the others.
_PAGE_NAME = re.compile(rf"v(\d+)\.({_HASH})\.(\d+)\.(\d+)\.({_HASH})\.({_HASH})\.(\d+)", re.ASCII)


@dataclass(frozen=True)
class PageRun:
    """Consecutive pages of one prompt."""

    namespace: str
    first_page: int
    parent: bytes  # The content key of the page before them, or empty.
    keys: tuple[bytes, ...]  # Content keys.


@dataclass(frozen=True)
class StoredPage:
    """One copy of a page. It is also the form of a trailer."""

    name: str
    stamp: int  # Random. It tells this copy from any other that has had the same name.
    lineage: Lineage
    version: int = VERSION


_TRAILER = TypeAdapter(StoredPage)


class PageName(NamedTuple):
    """A listing gives only names, so they have all that eviction needs."""

    version: int
    namespace: str  # A hash of it.
    epoch: int  # The latest flush of the namespace when the page was written.
    page: int  # Its number in its prompt.
    id: str  # A hash of the version, the fingerprint, the epoch and the content key.
    parent: str  # The id of the page before it.
    size: int  # In bytes.

    def __str__(self) -> str:
        return "v" + ".".join(map(str, self))

    @classmethod
    def parse(cls, name: str) -> "PageName | None":
        match = _PAGE_NAME.fullmatch(name)
        if not match:
            return None
        version, namespace, epoch, page, page_id, parent, size = match.groups()
        return cls(int(version), namespace, int(epoch), int(page), page_id, parent, int(size))


def short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def names_of(run: PageRun, fingerprint: str, epoch: int, body_bytes: int) -> list[PageName]:
    namespace = short_hash(run.namespace)
    ids = [short_hash(VERSION, fingerprint, epoch, key) for key in (run.parent, *run.keys)]
    return [
        PageName(
            version=VERSION,
            namespace=namespace,
            epoch=epoch,
            page=run.first_page + index,
            id=ids[index + 1],
            parent=ids[index],
            size=body_bytes + TRAILER_BYTES,
        )
        for index in range(len(run.keys))
    ]


def encode_trailer(page: StoredPage) -> bytes:
    text = _TRAILER.dump_json(page)
    return _crc(text) + text


def decode_trailer(name: str, trailer: bytes) -> StoredPage | None:
    """None unless it is a sound trailer of this version, written for the object called `name`."""
    text = trailer[CRC_BYTES:]
    if trailer[:CRC_BYTES] != _crc(text):
        return None
    try:
        page = _TRAILER.validate_json(text)
    except ValueError:
        return None
    return page if page.version == VERSION and page.name == name else None


def _crc(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(CRC_BYTES)

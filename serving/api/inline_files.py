"""The text of a file that a request has inline."""

import base64
import codecs
from urllib.parse import unquote_to_bytes

_NOT_TEXT = ("image/", "audio/", "video/", "application/pdf")


def read_file_data(data: str) -> str | None:
    """From a data URL or bare base64. None if the file is not text."""
    if not data.startswith("data:"):
        return read_base64(data, "")
    media_type, _, payload = data.removeprefix("data:").partition(",")
    if media_type.endswith(";base64"):
        return read_base64(payload, media_type)
    return _as_text(unquote_to_bytes(payload), media_type)


def read_base64(payload: str, media_type: str) -> str | None:
    try:
        # Clients wrap lines, and some leave out the padding.
        compact = "".join(payload.split()).rstrip("=")
        raw = base64.b64decode(compact + "=" * (-len(compact) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raw = payload.encode()  # The client sent the text itself.
    return _as_text(raw, media_type)


def _as_text(raw: bytes, media_type: str) -> str | None:
    if media_type.startswith(_NOT_TEXT) or raw.startswith(b"%PDF-"):
        return None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding, "replace" if media_type.startswith("text/") else "strict")
    except UnicodeError:
        return None
    return None if "\0" in text else text

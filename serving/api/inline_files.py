"""The text of a file that a request has inline."""

import base64
import codecs
import re
from urllib.parse import unquote_to_bytes

# Only real character sets are accepted. Some of Python's other codecs are slow, or can give half a
# surrogate pair.
_CHARSET = re.compile(
    r'charset="?((?:iso-|latin|windows-|cp|gb|big5|euc-|shift_|koi8|utf-16)[\w-]*)', re.IGNORECASE
)


def read_file_data(data: str) -> str | None:
    """Reads a data URL or bare base64. Returns None if the file is not text."""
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
        padding = "=" * (-len(compact) % 4)
        raw = base64.b64decode(compact + padding, altchars=b"-_", validate=True)
    except ValueError:
        raw = payload.encode()  # The client sent the text itself.
    return _as_text(raw, media_type)


def _as_text(raw: bytes, media_type: str) -> str | None:
    """Returns None if the file is not text.

    The bytes decide, because a media type is often guessed from the file's name: TypeScript
    arrives as video/mp2t.
    """
    if media_type.startswith("application/pdf") or raw.startswith(b"%PDF-"):
        return None
    encoding = "utf-8"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif charset := _CHARSET.search(media_type):
        encoding = charset[1]
    errors = "replace" if media_type.startswith("text/") else "strict"
    try:
        text = raw.decode(encoding, errors)
    except (UnicodeError, LookupError):
        return None
    return None if "\0" in text else text.removeprefix("\ufeff")

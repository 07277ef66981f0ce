"""The text of a file that a request has inline."""

import base64
import codecs
import re
from urllib.parse import unquote_to_bytes

# Names of character sets. Python has other codecs, some of which are slow or give half a surrogate pair.
_CHARSET = re.compile(
    r'charset="?((?:iso-|latin|windows-|cp|gb|big5|euc-|shift_|koi8|utf-16)[\w-]*)', re.IGNORECASE
)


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
    """The bytes decide, since a type is often guessed from a name: TypeScript comes as video/mp2t."""
    if media_type.startswith("application/pdf") or raw.startswith(b"%PDF-"):
        return None
    encoding = "utf-8"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif charset := _CHARSET.search(media_type):
        encoding = charset[1]
    try:
        text = raw.decode(encoding, "replace" if media_type.startswith("text/") else "strict")
    except (UnicodeError, LookupError):
        return None
    return None if "\0" in text else text.removeprefix("\ufeff")

"""The string formats that are enforced, as patterns. Any other format is only a note.

Each allows what both the standard and pydantic accept: no year 0, no leap second.
"""

_HEX = "[0-9a-fA-F]"

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LATE_DAY = "(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = rf"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|{_LATE_DAY})"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"

_AMOUNT = r"\d{1,6}"
_HOURS = f"T(?:{_AMOUNT}H(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?|{_AMOUNT}M(?:{_AMOUNT}S)?|{_AMOUNT}S)"
_DAYS = f"(?:{_AMOUNT}Y(?:{_AMOUNT}M)?(?:{_AMOUNT}D)?|{_AMOUNT}M(?:{_AMOUNT}D)?|{_AMOUNT}D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HOST_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
# These have no counts, which would multiply the lexer's states with those of a `maxLength`.
_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_DOMAIN = rf"(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"

_URI_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = f"(?:/{_URI_CHARACTER}*)*"
_QUERY = rf"(?:\?(?:{_URI_CHARACTER}|[/?])*)?(?:#(?:{_URI_CHARACTER}|[/?])*)?"
_PORT = r"(?:[1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"


def _groups(most: int) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_SHORT_IPV6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}|{_SHORT_IPV6})"
_HOST = rf"(?:{_DOMAIN}|[a-zA-Z](?:-*[a-zA-Z0-9])*|{_IPV4}|\[{_IPV6}\])"
_AUTHORITY = f"(?:[a-zA-Z0-9._~:-]+@)?{_HOST}(?::{_PORT})?"
_URI = (
    f"(?:(?!file:)[a-z][a-z0-9+.-]{{0,30}}://{_AUTHORITY}{_PATH}|file:///{_URI_CHARACTER}*{_PATH}"
    f"|(?:mailto|urn|tel|data):{_URI_CHARACTER}+{_PATH}){_QUERY}"
)

_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_AMOUNT}W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_DOMAIN}",
    "hostname": rf"{_HOST_LABEL}(?:\.{_HOST_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},  # Pydantic's.
}
FORMAT_PATTERNS = {name: f"^(?:{body})$" for name, body in _BODIES.items()}

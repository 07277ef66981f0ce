"""Dataclasses as lines of text: the type's name, a space, and JSON."""

from typing import Any, TypeAliasType, get_args

from pydantic import ConfigDict, TypeAdapter

# Log-probabilities may be infinite, and some messages hold raw bytes.
_CONFIG = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")


class Codec[Message]:
    def __init__(self, *unions: Any) -> None:
        """Each union is a `type` alias of dataclasses. Together they make up `Message`."""
        self._adapters: dict[bytes, TypeAdapter[Any]] = {}
        for union in unions:
            for kind in _members(union):
                # Pydantic refuses a config for a dataclass, but accepts one for a tuple around it.
                wrapped: Any = tuple[kind]  # type: ignore[valid-type]
                self._adapters[kind.__name__.encode()] = TypeAdapter(wrapped, config=_CONFIG)

    def encode(self, message: Message) -> bytes:
        name = type(message).__name__.encode()
        body = self._adapters[name].dump_json((message,))
        return b"%s %s\n" % (name, body)

    def decode(self, line: bytes) -> Message:
        """Raises `ValueError` for anything but a valid line."""
        name, _, body = line.partition(b" ")
        if name not in self._adapters:
            raise ValueError("not a known kind of message")
        (message,) = self._adapters[name].validate_json(body)
        return message


def _members(kind: Any) -> list[type]:
    """The dataclasses of a union, which may name other unions."""
    if not isinstance(kind, TypeAliasType):
        return [kind]
    return [member for option in get_args(kind.__value__) for member in _members(option)]

"""Dataclasses as lines of text: the type's name, a space, and JSON."""

from typing import Any, get_args

from pydantic import ConfigDict, TypeAdapter


class Codec:
    def __init__(self, *unions: Any) -> None:
        """`union` is a `type` alias of the dataclasses that may be sent."""
        config = ConfigDict(
            ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
        )
        # An adapter takes a config only for a type that cannot have its own, hence the tuple.
        self._adapters = {
            kind.__name__.encode(): TypeAdapter[Any](tuple[kind], config=config)  # type: ignore[valid-type]
            for union in unions
            for kind in get_args(union.__value__)
        }

    def encode(self, value: Any) -> bytes:
        name = type(value).__name__.encode()
        return b"%s %s\n" % (name, self._adapters[name].dump_json((value,)))

    def decode(self, line: bytes) -> Any:
        """Raises `ValueError` for anything but a valid line."""
        name, _, body = line.partition(b" ")
        if name not in self._adapters:
            raise ValueError("not a known kind of message")
        return self._adapters[name].validate_json(body)[0]

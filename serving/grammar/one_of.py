"""Proves that the options of a oneOf exclude each other, so that it can be read as anyOf."""

from collections.abc import Iterator

from serving.grammar.schema import SchemaReader
from serving.grammar.shapes import Array, Constants, Number, Object, Shape, String
from serving.grammar.subschema import Node

_MAX_TAG_DEPTH = 3  # How many objects deep the property that tells two options apart may be.


def exclusive_shapes(reader: SchemaReader, node: Node) -> Iterator[Shape]:
    """The node's shapes. Whatever a reply writes for one of them fits the node."""
    for branch in reader.branches(node):
        for shape in reader.shapes(branch):
            rivals = () if isinstance(shape, Constants) else branch.rivals
            for rival in rivals:
                depths = range(1, _MAX_TAG_DEPTH + 1)  # A tag is nearly always at the top.
                if all(_may_fit(reader, shape, (rival,), depth) for depth in depths):
                    raise rival.refuse(
                        "oneOf",
                        "has an option that may overlap another; use anyOf, or tell the options "
                        "apart by their type or by a required constant",
                    )
            yield shape


def _may_fit(reader: SchemaReader, shape: Shape, node: Node, depth: int) -> bool:
    """False only if nothing that a reply writes for `shape` fits `node`."""
    if isinstance(shape, Constants):
        return any(reader.accepts(node, value) for value in shape.values)
    for branch in reader.branches(node):
        if branch.constants is not None:
            if any(reader.fits(shape, value) for value in branch.constants.values()):
                return True
        elif any(_may_overlap(reader, shape, other, depth) for other in branch.shapes):
            return True
    return False


def _may_overlap(reader: SchemaReader, shape: Shape, other: Shape, depth: int) -> bool:
    match shape, other:
        case Number(), Number():
            return not (shape.is_below(other) or other.is_below(shape))
        case String(), String():
            return shape.length.overlaps(other.length)
        case Array(), Array():
            return shape.length.overlaps(other.length)
        case Object(), Object():
            return depth == 0 or not _has_telling_key(reader, shape, other, depth)
    return False


def _has_telling_key(reader: SchemaReader, shape: Object, other: Object, depth: int) -> bool:
    writes_other_keys = shape.is_open or shape.patterns
    if not writes_other_keys and not other.required.issubset(shape.keys):
        return True
    for key in shape.keys:
        if key in shape.required or key in other.required:
            theirs = reader.member(other, key)
            branches = reader.branches(reader.member(shape, key))
            ours = (each for branch in branches for each in reader.shapes(branch))
            if not any(_may_fit(reader, each, theirs, depth - 1) for each in ours):
                return True
    return False

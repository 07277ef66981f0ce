"""Random JSON schemas whose values are bounded, so that a model of random weights soon ends one."""

import random

KEYS = ["a", "id", "name", "größe", "名前", "x y", 'q"', "a/b", "🙂", "type", "$ref"]
CONSTANTS = ["red", "", " pad ", "5", "null", 'a"b\\', "日本", "l\n2", 5, -0.5, True, None, [1], {}]
PATTERNS = [
    r"^[a-f]{2,4}$",
    r"^\d{3}-\w$",
    r"^(yes|no|né)$",
    r'^["\\\n]{1,2}$',
    r"^\S.?\W$",
    r"^(?!a)(?=.*\d)[a-c1]{1,3}$",
    r"^(true|1|\[\])$",
]


def random_schema(rng: random.Random, is_object: bool = False):
    """`is_object` makes a schema that a tool's parameters can be."""
    definitions = {}
    make = _object if is_object or rng.random() < 0.6 else _value
    schema = make(rng, definitions, depth=2)
    return schema | {"$defs": definitions} if definitions else schema


def _value(rng, definitions, depth):
    if depth == 0 or rng.random() < 0.4:
        return rng.choice([_string, _string, _number, _constants, _several_types])(rng)
    make = rng.choice([_object, _array, _any_of, _tagged_union, _reference, _linked_list])
    return make(rng, definitions, depth)


def _string(rng):
    shortest = rng.randint(0, 2)
    keywords = [
        {"minLength": shortest, "maxLength": shortest + rng.randint(0, 4)},
        {"pattern": rng.choice(PATTERNS)},
        {"pattern": rng.choice(["a", "^x", r"\d$"]), "maxLength": 4},
        {"format": rng.choice(["date", "ipv4"])},
    ]
    return {"type": "string"} | rng.choice(keywords)


def _number(rng):
    low = rng.choice([0, 1, -7, 95, -0.25, 0.5, 1000])
    schema = {
        "type": rng.choice(["integer", "number"]),
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): low + rng.choice([4, 7.5, 120]),
    }
    if rng.random() < 0.2:
        schema["multipleOf"] = rng.choice([2, 3, 0.5])
    return schema


def _constants(rng):
    if rng.random() < 0.25:
        return {"const": rng.choice(CONSTANTS)}
    return {"enum": rng.sample(CONSTANTS, rng.randint(1, 4))}


def _several_types(rng):
    types = rng.sample(["string", "integer", "boolean", "null"], rng.randint(1, 3))
    return {"type": types, "maxLength": 4, "minimum": 10, "maximum": 20}


def _object(rng, definitions, depth):
    keys = rng.sample(KEYS, rng.randint(1, 3))
    schema = {
        "type": "object",
        "properties": {key: _value(rng, definitions, depth - 1) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
    }
    if rng.random() < 0.15:
        return schema | {
            "additionalProperties": _value(rng, definitions, depth=0),
            "propertyNames": {"maxLength": 5},
            "maxProperties": len(keys) + 1,
        }
    return schema | rng.choice([{}, {"additionalProperties": False}])


def _array(rng, definitions, depth):
    schema = {"type": "array", "minItems": rng.randint(0, 1), "maxItems": 2}
    if rng.random() < 0.2:
        return schema | {"items": _constants(rng), "uniqueItems": True}
    if rng.random() < 0.3:
        schema["prefixItems"] = [_value(rng, definitions, depth=0)]
    return schema | {"items": _value(rng, definitions, depth - 1)}


def _any_of(rng, definitions, depth):
    return {"anyOf": [_value(rng, definitions, depth - 1) for _ in range(rng.randint(2, 3))]}


def _tagged_union(rng, definitions, depth):
    options = []
    for tag in ("cat", "dog"):
        properties = {"kind": {"const": tag}, "v": _value(rng, definitions, depth - 1)}
        options.append({"type": "object", "properties": properties, "required": ["kind"]})
    return {"oneOf": options}


def _reference(rng, definitions, depth):
    schema = _value(rng, definitions, depth - 1)
    name = f"D{len(definitions)}"
    definitions[name] = schema
    return {"$ref": f"#/$defs/{name}"}


def _linked_list(rng, definitions, depth):
    """It ends at each link with a chance of a half or so."""
    name = f"D{len(definitions)}"
    link = {"$ref": f"#/$defs/{name}"}
    properties = {"v": _constants(rng), "next": {"anyOf": [link, {"type": "null"}]}}
    definitions[name] = {"type": "object", "properties": properties, "required": ["v"]}
    return dict(link)

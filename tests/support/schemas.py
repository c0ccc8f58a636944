"""Varied JSON schemas whose instances stay short, whatever tokens a model picks."""


def text(most=8, least=0):
    return {"type": "string", "minLength": least, "maxLength": most}


def whole(least=0, most=99):
    return {"type": "integer", "minimum": least, "maximum": most}


def array(items, most=3, least=0):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}

SCHEMAS = [
    BOOLEAN,
    text(12, 3),
    whole(-40, 1200),
    {"type": "integer", "exclusiveMinimum": -3, "exclusiveMaximum": 3},
    {"type": "integer", "minimum": 10, "maximum": 200, "multipleOf": 7},
    {"enum": ["red", "green", "blue", 'a "quoted" one', "世界", "back\\slash"]},
    {"enum": [1, 2.5, None, True, "x", [1, 2], {"a": "b"}]},
    {"const": {"status": "ok", "codes": [200, 204]}},
    {"type": "string", "enum": ["yes", "no", 3, "much too long"], "maxLength": 3},
    {"type": ["string", "null", "boolean"], "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,4}$"},
    record(id={"type": "string", "format": "uuid"}, day={"type": "string", "format": "date"}),
    record(host={"type": "string", "format": "ipv4"}, note=text(4) | {"format": "a-format-of-our-own"}),
    array(whole(), 5, 2),
    array(array(BOOLEAN, 2), 2, 1),
    {"type": "array", "prefixItems": [text(4), whole(), BOOLEAN], "items": False, "minItems": 3},
    {"type": "array", "prefixItems": [{"const": "sum"}], "items": whole(), "minItems": 1, "maxItems": 4},
    record(),
    record(name=text(10, 1), age=whole(0, 120), member=BOOLEAN),
    {"type": "object", "properties": {"a": whole(), "b": text(4), "c": BOOLEAN}, "required": ["b"]},
    {"properties": {"first": BOOLEAN, "second": NULL}},
    record(**{"naïve key": BOOLEAN, 'with "quotes"': whole(), "a/b": NULL, "$ref": text(3), "": BOOLEAN}),
    record(order=record(id=whole(1, 9999), lines=array(record(item=text(5), count=whole(1, 9)), 2, 1))),
    {"anyOf": [whole(), text(4), array(BOOLEAN, 2), NULL]},
    {"oneOf": [whole(), text(4), record(done=BOOLEAN)]},
    {"allOf": [{"properties": {"a": whole(0, 50)}, "required": ["a"]}, {"properties": {"a": whole(40), "b": BOOLEAN}}]},
    {
        "type": "object",
        "properties": {"email": text(5), "phone": whole(100, 999)},
        "anyOf": [{"required": ["email"]}, {"required": ["phone"]}],
    },
    {"$defs": {"point": record(x=whole(), y=whole())}, **record(start=ref("point"), end=ref("point"))},
    {"definitions": {"word": text(9)}, **record(word={"$ref": "#/definitions/word", "maxLength": 2, "title": "Word"})},
    {"$defs": {"link": record(value=whole(0, 9), next={"anyOf": [ref("link"), NULL]})}, **ref("link")},
    {  # as pydantic writes a discriminated union and a default
        "$defs": {
            "Cat": record(kind={"const": "cat", "title": "Kind", "type": "string"}, lives=whole(1, 9)),
            "Dog": record(kind={"const": "dog", "title": "Kind", "type": "string"}, good=BOOLEAN),
        },
        "properties": {
            "pet": {
                "discriminator": {"mapping": {"cat": "#/$defs/Cat", "dog": "#/$defs/Dog"}, "propertyName": "kind"},
                "oneOf": [ref("Cat"), ref("Dog")],
            },
            "name": {"anyOf": [text(6), NULL], "default": None, "description": "What it is called"},
        },
        "required": ["pet"],
        "title": "Owner",
        "type": "object",
    },
]

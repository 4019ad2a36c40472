"""Which keys an object may have, in the keywords that llguidance knows."""

from collections import Counter
from typing import Any

from tokenspool.web.submit.schemas.document import NESTING, Document, Node, listed, mapped
from tokenspool.web.submit.schemas.probe import fault_in_schema
from tokenspool.web.submit.schemas.scalars import FORMAT_PATTERNS, LENGTHS

ANNOTATIONS = {"type", "title", "description", "default", "examples", "$id", "$comment"}
KEY_PATTERNS = FORMAT_PATTERNS | {"uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"}


def only_keys(nodes: list[Node]) -> list[str] | None:
    """Return the keys that these subschemas of one value name, unless it should have others too.

    JSON Schema allows any further key by default, and a model then invents them without end.
    """
    if not any("properties" in each for each in nodes):
        return None
    names: dict[str, None] = {}
    for node in nodes:
        further = (node.get(each) for each in ("additionalProperties", "unevaluatedProperties"))
        if any(each not in (None, False) for each in further):
            return None
        if node.keys() & {"const", "enum", "patternProperties"}:
            return None
        names |= dict.fromkeys([*mapped(node, "properties"), *map(str, listed(node, "required"))])
    least = [each["minProperties"] for each in nodes if type(each.get("minProperties")) is int]
    return list(names) if len(names) >= max(least, default=0) else None


def share_an_object(groups: list[list[Node]]) -> bool:
    """Tell whether two groups describe the same property, and an object may lie within it."""
    counts: Counter[str] = Counter()
    for group in groups:
        described = (each for node in group for each in mapped(node, "properties").items())
        counts.update({name for name, of in described if isinstance(of, dict) and NESTING & {*of}})
    return any(count > 1 for count in counts.values())


def without_property_names(node: Node, document: Document) -> Node | None:
    """Express a map's `propertyNames` in other keywords, or return None if they cannot."""
    rule = document.followed(node["propertyNames"])
    rest = {keyword: value for keyword, value in node.items() if keyword != "propertyNames"}
    if rule is True or (isinstance(rule, dict) and rule.keys() <= ANNOTATIONS):
        return rest
    if not isinstance(rule, dict) or node.get("properties") or node.get("patternProperties"):
        return None
    rule = {keyword: value for keyword, value in rule.items() if keyword not in ANNOTATIONS}
    value, closed = rest.get("additionalProperties", True), rest | {"additionalProperties": False}
    if rule.keys() in ({"enum"}, {"const"}):
        names = [rule["const"]] if "const" in rule else listed(rule, "enum")
        return closed | {"properties": {name: value for name in names if isinstance(name, str)}}
    pattern = _key_pattern(rule)
    if pattern is None or fault_in_schema({"type": "string", "pattern": pattern}):
        return None
    return closed | {"patternProperties": {pattern: value}}


def is_used_up(pattern: str, names: list[str]) -> bool:
    """Tell whether a pattern matches only named keys, on which llguidance fails in mid-job."""
    others = {"patternProperties": {pattern: True}, "additionalProperties": False}
    schema = {"type": "object", "properties": dict.fromkeys(names, False), **others}
    return bool(names) and bool(fault_in_schema(schema, b'{"'))


def _key_pattern(rule: Node) -> Any:
    # zod adds a `format` that is only a name for the pattern, so it can be ignored.
    if rule.keys() - {"format"} == {"pattern"}:
        return rule["pattern"]
    if rule.keys() == {"format"} and str(rule["format"]) in KEY_PATTERNS:
        return f"^{KEY_PATTERNS[rule['format']]}$"
    if rule.keys() <= set(LENGTHS):
        return rf"^[\s\S]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    return None

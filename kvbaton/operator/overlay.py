"""Laying a user's pod template over ours."""

from typing import Any

from kvbaton.operator.names import Object

# What tells the items of a list apart. Any other list is replaced whole.
_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "ports": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
}
# Items of the other lists replace ours, since a variable or a volume with two sources is invalid.
_MERGED = ("containers", "initContainers")


def overlay(ours: Object, theirs: Object) -> Object:
    """As in a strategic merge patch, null removes a field and `$patch: delete` removes an item."""
    result = dict(ours)
    for name, value in theirs.items():
        old = result.get(name)
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict):
            result[name] = overlay(old if isinstance(old, dict) else {}, value)
        elif name in _KEYS and _holds_maps(old) and _holds_maps(value):
            result[name] = _merge_items(name, result[name], value)
        else:
            result[name] = value
    return result


def _holds_maps(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)


def _merge_items(name: str, ours: list[Object], theirs: list[Object]) -> list[Object]:
    def identity(item: Object) -> str:
        return repr(item.get(_KEYS[name], item))  # an item with no key is only ever itself

    items = {identity(item): item for item in ours}
    for item in theirs:
        key = identity(item)
        if item.get("$patch") == "delete":
            items.pop(key, None)
        else:
            items[key] = overlay(items.get(key, {}), item) if name in _MERGED else item
    return list(items.values())

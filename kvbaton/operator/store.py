"""The operator's copy of the cluster, fed by watches, by lists and by the answers to its own writes."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from kvbaton.operator.names import Object, stem
from kvbaton.protocol.cluster import DEPLOYMENT
from kvbaton.spec.deployment import KIND

Family = tuple[str, str]  # a namespace and a stem: one resource, with all that is made for it
_Address = tuple[str, str, str]  # kind, namespace and name


class Store:
    """Its three sources overtake one another, so an object is only ever replaced by a newer version."""

    def __init__(self, changed: Callable[[Family], None]) -> None:
        self._changed = changed
        self._objects: dict[_Address, Object] = {}
        self._gone: dict[_Address, int] = {}  # the versions as of which objects were deleted
        self._listed: dict[str, int] = {}  # that of each kind's last full list
        self._families: defaultdict[Family, dict[_Address, Object]] = defaultdict(dict)

    def families(self) -> list[Family]:
        return list(self._families)

    def family(self, family: Family) -> list[Object]:
        return list(self._families.get(family, {}).values())

    def find(self, like: Object) -> Object | None:
        return self._objects.get(_address(like))

    def put(self, found: Object, *, quietly: bool = False) -> None:
        old = self.find(found)
        if _version(found) <= (_version(old) if old else self._gone.get(_address(found), 0)):
            return
        if old and _family(old) != _family(found):
            self.drop(old)
        # Most of an object's size, and of no use here.
        metadata = {name: value for name, value in found["metadata"].items() if name != "managedFields"}
        address = _address(found)
        self._objects[address] = self._families[_family(found)][address] = found | {"metadata": metadata}
        if not quietly:
            self._changed(_family(found))

    def drop(self, gone: Object) -> None:
        old, address = self.find(gone), _address(gone)
        self._gone[address] = max(_version(gone), self._gone.get(address, 0))
        # Not its successor of the same name, nor itself since it got a lost label back.
        if old is None or _version(old) > _version(gone):
            return
        family = _family(old)
        del self._objects[address], self._families[family][address]
        if not self._families[family]:
            del self._families[family]
        self._changed(family)

    def relist(self, kind: str, listed: Iterable[Object], version: int, family: Family | None = None) -> None:
        """Take in a list of all objects of a kind, or of all in one family. A watch may miss a deletion."""
        present = {_address(each): each for each in listed}
        for old in list(self._objects.values()) if family is None else self.family(family):
            if old["kind"] == kind and _address(old) not in present and _version(old) <= version:
                self.drop(old)
        for each in present.values():
            self.put(each)
        if family is None:  # by now, nothing older than the list before this one is still on its way
            settled, self._listed[kind] = self._listed.get(kind, 0), version
            self._gone = {at: last for at, last in self._gone.items() if at[0] != kind or last > settled}


def _address(of: Object) -> _Address:
    return of["kind"], of["metadata"]["namespace"], of["metadata"]["name"]


def _family(of: Object) -> Family:
    metadata = of["metadata"]
    name = stem(metadata["name"]) if of["kind"] == KIND else metadata.get("labels", {}).get(DEPLOYMENT, "")
    return metadata["namespace"], name


def _version(of: Object) -> int:
    return int(of["metadata"]["resourceVersion"])

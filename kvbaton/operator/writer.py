"""Carrying out a plan's writes, and none where the cluster already agrees with it."""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterable, Iterator

from kvbaton.operator.api import WATCHED, Api, ApiError
from kvbaton.operator.events import Event, transitions
from kvbaton.operator.names import Object, Owner, digest
from kvbaton.operator.plan import Key, Plan, key
from kvbaton.operator.shared_objects import secret
from kvbaton.operator.store import Store

log = logging.getLogger(__name__)


class Writer:
    """Of one resource."""

    def __init__(self, api: Api, store: Store, owner: Owner) -> None:
        self._api, self._store, self.owner = api, store, owner
        # The API server fills in and respells what it is sent, so the two are never compared directly.
        self._applied: dict[Key, tuple[str, str]] = {}  # digests of what was sent, and of what came of it
        self._has_secret = False

    async def carry_out(self, resource: Object, plan: Plan) -> dict[Key, str]:
        """Returns the objects that were refused, each with why."""
        events: list[Event] = []
        refusals: dict[Key, str] = {}
        new = [
            key(each) for each in plan.apply if each["kind"] == "StatefulSet" and not self._store.find(each)
        ]
        if plan.apply and (plan.lacks_secret or not self._has_secret):
            with _noting(refusals, ("Secret", self.owner.secret)):
                events += await self._create_secret(replacing=plan.lacks_secret)
        for wanted in plan.apply:
            with _noting(refusals, key(wanted)):
                events += await self._apply(wanted)
        self._applied = {name: self._applied[name] for name in map(key, plan.apply) if name in self._applied}
        started = [name for kind, name in new if (kind, name) not in refusals]
        # Without its record a revision takes no traffic, so stopping an engine could leave none that serves.
        stopped = [] if "ControllerRevision" in dict(refusals.keys()) else await self._delete(plan.delete)
        for verb, names in (("Starting", started), ("Draining", stopped)):
            events += [Event(f"{verb}Engines", f"{verb} {', '.join(names)}")] if names else []
        await self._announce([*plan.events, *events, *await self._report(resource, plan.status)])
        return refusals

    async def _apply(self, wanted: Object) -> list[Event]:
        # One that is not watched may exist all the same: it may have lost our label, or be a user's own.
        live = self._store.find(wanted) or await self._api.get(wanted)
        if live and not self.owner.claims(live):
            raise ApiError(403, "that name is taken by an object that is not this resource's: rename one")
        sent, last = digest(wanted), self._applied.get(key(wanted))
        if live and last == (sent, _fingerprint(live)):
            return []
        result = await self._api.apply(wanted)
        self._applied[key(wanted)] = sent, _fingerprint(result)
        if wanted["kind"] in WATCHED:
            self._store.put(result, quietly=True)
        if last and last[0] == sent and (not live or _fingerprint(live) != _fingerprint(result)):
            fate = "changed" if live else "deleted"
            return [Event("DriftRepaired", f"{' '.join(key(wanted))} had been {fate}", warning=True)]
        return []

    async def _create_secret(self, *, replacing: bool) -> list[Event]:
        try:
            await self._api.create(secret(self.owner, secrets.token_urlsafe(32)))
        except ApiError as error:
            if error.status != 409:
                raise
            replacing = False
        self._has_secret = True
        cure = "pods that started with the old one cannot work with newer pods, so delete them"
        lost = Event("SecretReplaced", f"Secret {self.owner.secret} had been deleted; {cure}", warning=True)
        return [lost] if replacing else []

    async def _delete(self, objects: Iterable[Object]) -> list[str]:
        """Returns the engines among them."""
        engines = []
        for each in objects:
            await self._api.delete(each)
            self._store.drop(self._store.find(each) or each)
            engines += [each["metadata"]["name"]] if each["kind"] == "StatefulSet" else []
        return engines

    async def _report(self, resource: Object, status: Object) -> list[Event]:
        before = resource.get("status", {})
        if before == status:
            return []
        metadata = {name: resource["metadata"][name] for name in ("name", "namespace", "uid")}
        patch = {"apiVersion": resource["apiVersion"], "kind": resource["kind"], "metadata": metadata}
        self._store.put(await self._api.apply(patch | {"status": status}, "/status"), quietly=True)
        return transitions(before, status)

    async def _announce(self, events: Iterable[Event]) -> None:
        for event in events:
            level = logging.WARNING if event.warning else logging.INFO
            log.log(level, "%s/%s %s: %r", self.owner.namespace, self.owner.name, event.reason, event.message)
            with contextlib.suppress(ApiError):  # it is in the log, and must not hold up the work
                await self._api.create(event.about(self.owner, time.time()))


@contextlib.contextmanager
def _noting(refusals: dict[Key, str], name: Key) -> Iterator[None]:
    """One refused object does not keep the others from being made."""
    try:
        yield
    except ApiError as error:
        if not error.refusal:
            raise
        absent = name[0] == "PodGroup" and error.status == 404
        cause = "this cluster has no Volcano: install it, or set scheduling.gang to none" if absent else error
        refusals[name] = f"{' '.join(name)} was refused: {cause}"


def _fingerprint(live: Object) -> str:
    """Of all that can drift. Annotations are left out, since controllers write their own there."""
    body = {name: value for name, value in live.items() if name not in ("metadata", "status")}
    return digest([body, *(live["metadata"].get(name) for name in ("uid", "labels", "ownerReferences"))])

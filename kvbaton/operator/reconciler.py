"""The loop of one resource. Each has its own, so one that is broken or slow stalls no other."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

from kvbaton.operator.api import WATCHED, Api, ApiError
from kvbaton.operator.autoscaler import Autoscaler
from kvbaton.operator.names import Object, Owner
from kvbaton.operator.plan import Observed, Plan, plan
from kvbaton.operator.router_client import RouterClient, RouterError
from kvbaton.operator.routers import Router
from kvbaton.operator.settings import Settings
from kvbaton.operator.status import standstill
from kvbaton.operator.store import Family, Store
from kvbaton.operator.trial import ProbeRequest
from kvbaton.operator.writer import Writer
from kvbaton.protocol.cluster import DEPLOYMENT
from kvbaton.spec.deployment import KIND

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.2
_LONGEST_GATHER_SECONDS = 30.0
_RETRY_SECONDS = 1.0
_TICK_SECONDS = 10.0  # for deadlines, while a resource is not settled
_LONGEST_RETRY_SECONDS = 60.0


class Reconciler:
    def __init__(
        self, family: Family, store: Store, api: Api, routers: RouterClient, settings: Settings
    ) -> None:
        self._family, self._store, self._settings = family, store, settings
        self._api, self._routers = api, routers
        self._woken = asyncio.Event()
        self._writer: Writer | None = None
        self._learnt = Observed()  # what earlier passes found out that no watch tells
        self._searched = 0.0  # when Events were last searched
        self._held = 0  # passes in a row in which an engine was not stopped after all
        self._probe: asyncio.Task[None] | None = None
        self._autoscaler = Autoscaler()
        self._polling: asyncio.Task[None] | None = None

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Returns once the resource has gone."""
        failures = 0
        try:
            while resource := self._resource():
                self._woken.clear()
                try:
                    wait, failures = await self._pass(resource), 0
                except Exception as error:
                    failures += 1
                    wait = min(_RETRY_SECONDS * failures**2, _LONGEST_RETRY_SECONDS)
                    log.error("%s/%s: %r", *self._family, error, exc_info=not isinstance(error, ApiError))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), wait)
                # Changes come in bursts. The busier the API server, the more of them one pass should take in.
                await asyncio.sleep(min(_GATHER_SECONDS * (1 + self._api.backlog), _LONGEST_GATHER_SECONDS))
        finally:
            for task in filter(None, (self._probe, self._polling)):
                task.cancel()

    def _resource(self) -> Object | None:
        found = (each for each in self._store.family(self._family) if each["kind"] == KIND)
        return next((each for each in found if "deletionTimestamp" not in each["metadata"]), None)

    def _plan(self, resource: Object, observed: Observed) -> Plan:
        children = [each for each in self._store.family(self._family) if each["kind"] != KIND]
        try:
            return plan(resource, replace(observed, objects=children), self._settings, time.time())
        except Exception as error:
            # As from a record that was edited by hand. The status must not stay silent about it.
            log.exception("%s/%s cannot be planned", *self._family)
            return Plan(standstill(resource, "OperatorError", repr(error), time.time()), settled=True)

    async def _pass(self, resource: Object) -> float | None:
        """Returns the seconds until the next, if nothing changes."""
        owner = Owner.of(resource)
        if self._writer is None or self._writer.owner != owner:
            self._writer, self._learnt = Writer(self._api, self._store, owner), Observed()
            self._autoscaler.ask(None)
            self._autoscaler, self._polling = Autoscaler(), None
        observed = replace(self._learnt, advice=self._autoscaler.advice)
        planned = hoped = self._plan(resource, observed)
        if any(each["kind"] == "StatefulSet" for each in planned.delete):
            planned = self._plan(resource, await self._make_sure(planned, observed))
        refusals = await self._writer.carry_out(resource, planned)
        self._autoscaler.ask(planned.question)
        if planned.question and (self._polling is None or self._polling.done()):
            self._polling = asyncio.create_task(self._autoscaler.run(self._routers, self._family, self.wake))

        warnings = await self._search_events(planned)
        # A probe may have ended meanwhile, and its outcome is then for the next pass.
        outcome = None if self._learnt.outcome is observed.outcome else self._learnt.outcome
        self._learnt = Observed(
            records=[each for each in planned.apply if each["kind"] == "ControllerRevision"],
            refusals=refusals,
            warnings=warnings,
            outcome=outcome,
            router_trouble=self._learnt.router_trouble if planned.probe else "",
        )
        if planned.probe and not outcome and (self._probe is None or self._probe.done()):
            self._probe = asyncio.create_task(self._run_probe(*planned.probe))
        self._held = self._held + 1 if planned.delete != hoped.delete else 0
        if self._held or (refusals, warnings) != (observed.refusals, observed.warnings):
            return min(_RETRY_SECONDS * max(1, self._held), _TICK_SECONDS)
        return None if planned.settled else _TICK_SECONDS

    async def _make_sure(self, planned: Plan, observed: Observed) -> Observed:
        """Before an engine is stopped: a watch may lag, and so may the routers' own."""
        namespace, stem = self._family
        for kind in ("Pod", "StatefulSet", "ControllerRevision"):
            selector = f"{WATCHED[kind].selector},{DEPLOYMENT}={stem}"
            self._store.relist(
                kind, *await self._api.list(kind, namespace, label_selector=selector), self._family
            )
        try:
            return replace(observed, routed=await self._routers.routed(namespace, planned.routers))
        except RouterError as error:
            return replace(observed, routed=(), router_trouble=str(error))

    async def _search_events(self, planned: Plan) -> dict[str, str]:
        if time.monotonic() < self._searched + _TICK_SECONDS or not planned.unexplained:
            return {uid: text for uid, text in self._learnt.warnings.items() if uid in planned.unexplained}
        self._searched, warnings = time.monotonic(), {}
        for uid in planned.unexplained:
            selector = f"involvedObject.uid={uid}"
            events, _ = await self._api.list("Event", self._family[0], field_selector=selector)
            last = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default={})
            if last.get("type") == "Warning" and last.get("reason") != "FailedScheduling":
                warnings[uid] = last.get("message", "")
        return warnings

    async def _run_probe(self, router: Router, request: ProbeRequest) -> None:
        try:
            result = await self._routers.probe(self._family[0], router, request)
            self._learnt = replace(self._learnt, outcome=(request.pair, result), router_trouble="")
        except RouterError as error:
            # A router that has only just started may not listen yet, nor have heard of the pods.
            trouble = str(error) if router.ready and error.status != 404 else ""
            self._learnt = replace(self._learnt, router_trouble=trouble)
            await asyncio.sleep(_RETRY_SECONDS)
        self.wake()

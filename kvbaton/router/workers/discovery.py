"""Keeps the fleet equal to one deployment's pods in a cluster."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvbaton.protocol.cluster import ADMITTED, DEPLOYMENT, POD_INDEX, ROLE
from kvbaton.router.config import Discovery
from kvbaton.router.workers import roster
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.mirror import Mirror, credentials


@asynccontextmanager
async def discovering(where: Discovery, fleet: Fleet) -> AsyncIterator[None]:
    def changed() -> None:
        # Pods without their revisions would all look unverified.
        if pods.objects is not None and revisions.objects is not None:
            fleet.enrol(roster.of_pods(where.deployment, pods.objects.values(), revisions.objects.values()))

    ours = f"{DEPLOYMENT}={where.deployment}"
    pods: Mirror[roster.Pod] = Mirror(
        roster.Pod,
        f"/api/v1/namespaces/{where.namespace}/pods",
        f"{ours},{ROLE} in (prefill,decode),{POD_INDEX}=0",
        changed,
    )
    revisions: Mirror[roster.Object] = Mirror(
        roster.Object,
        f"/apis/apps/v1/namespaces/{where.namespace}/controllerrevisions",
        f"{ours},{ADMITTED}=true",
        changed,
    )
    await credentials()  # to have none is a mistake, which no retry cures
    tasks = [asyncio.create_task(mirror.run()) for mirror in (pods, revisions)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

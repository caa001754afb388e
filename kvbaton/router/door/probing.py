"""The routes by which a fleet is proved: whom there is to probe, and one probe."""

from dataclasses import replace
from typing import get_args

import msgspec
from fastapi import FastAPI, Request, Response

from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.probe import CANDIDATES_PATH, PROBE_PATH, Candidate, Candidates
from kvbaton.protocol.transfer import Codec, Split
from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.answering.probe import probe, probe_alone
from kvbaton.router.door.asgi import read_body
from kvbaton.router.errors import ApiError
from kvbaton.router.formats import body
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.member import Member


def add_probe_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    fleet = dispatcher.fleet
    split: Split = "auto" if dispatcher.meter.chooses_route else "always" if dispatcher.splits else "never"

    @app.get(CANDIDATES_PATH)
    async def candidates() -> Response:
        workers = [_candidate(member) for member in fleet.members.values()]
        return _json(Candidates(split, dispatcher.meter.codecs, workers))

    @app.post(PROBE_PATH)
    async def probe_pair(request: Request) -> Response:
        fields = body.parse(await read_body(request.scope, request.receive))
        if not dispatcher.splits and body.field(fields, "prefill") is None:
            return _json(await probe_alone(dispatcher.handovers, _named(fleet, fields, "decode")))
        prefill, decode = _named(fleet, fields, "prefill"), _named(fleet, fields, "decode")
        handovers = replace(dispatcher.handovers, codec=_codec(fields, dispatcher.handovers.codec))
        if not isinstance(timed := body.field(fields, "timed"), bool | None):
            raise ApiError(400, "`timed` must be true or false, or left out.")
        return _json(await probe(handovers, prefill, decode, timed=bool(timed)))


def _json(answer: msgspec.Struct) -> Response:
    return Response(msgspec.json.encode(answer), media_type="application/json")


def _candidate(member: Member) -> Candidate:
    problem = None if member.health == "ready" else member.problem
    listed = (
        member.id,
        member.role,
        "draining" if member.leaving else member.state,
        problem,
        member.inflight,
    )
    about = member.descriptor
    return (
        Candidate(*listed, about.node, about.compatibility, about.fell_back) if about else Candidate(*listed)
    )


def _named(fleet: Fleet, fields: body.Fields, role: Role) -> Member:
    name = body.field(fields, role)
    if not isinstance(name, str):
        raise ApiError(400, f'`{role}` must be a worker\'s id from /fleet, such as "{role}-0".')
    member = fleet.members.get(name)
    if member is None or member.role != role:
        raise ApiError(404, f"There is no {role} worker {name[:80]!r}; /fleet lists the ids.")
    return member


def _codec(fields: body.Fields, default: Codec) -> Codec:
    asked = body.field(fields, "codec")
    codecs: tuple[Codec, ...] = get_args(Codec)
    if asked is not None and asked not in codecs:
        raise ApiError(400, f"`codec` must be one of {', '.join(codecs)}, or left out.")
    return asked or default

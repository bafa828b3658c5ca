"""JSON, errors and event streams, in the form that each family of routes has."""

import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from bothways.errors import BothwaysError

OTHERS_ROUTES = ("/v1/", "/infill")
ERROR_TYPES = {401: "authentication_error", 500: "server_error", 503: "unavailable_error"}


def reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, which can carry any text that a client sent."""
    return Response(json.dumps(content), status, headers, "application/json")


def refusal(path: str, status: int, reason: str, headers: Mapping[str, str] | None = None) -> Response:
    return reply(_error(path, status, reason), status, headers)


async def answer(
    request: Request, events: AsyncIterator[Any], streams: bool = False, last: str | None = None
) -> Response:
    """The last event, or all as server-sent events.

    The first is awaited here, so a refusal gets its status.
    """
    if not streams:
        return reply([event async for event in events][-1])
    first = await anext(events)

    async def lines() -> AsyncIterator[str]:
        yield _event(first)
        try:
            async for event in events:
                yield _event(event)
        except BothwaysError as error:
            yield _event(_error(request.url.path, 400, str(error)))
        except HTTPException:  # the client has gone
            return
        if last is not None:
            yield f"data: {last}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


def _event(content: Any) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _error(path: str, status: int, reason: str) -> dict[str, Any]:
    if not path.startswith(OTHERS_ROUTES):
        return {"error": reason}
    return {
        "error": {"message": reason, "type": ERROR_TYPES.get(status, "invalid_request_error"), "code": status}
    }

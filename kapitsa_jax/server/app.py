"""Puts the routes together, behind the checks that every request passes."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from kapitsa_jax.protocols import anthropic_messages, openai_common
from kapitsa_jax.protocols.errors import ApiError
from kapitsa_jax.server import access, api, status, tenants
from kapitsa_jax.server.accounts import check_room, count
from kapitsa_jax.server.context import STATE, ServerState, tenant_of
from kapitsa_jax.server.errors import as_api_error
from kapitsa_jax.server.keys import short_name
from kapitsa_jax.server.link import STOPPING
from kapitsa_jax.server.request_record import CLIENT_LEFT, RECORD, RequestRecord

_SOON = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _SOON, 503: _SOON}


def create_app(state: ServerState) -> web.Application:
    app = web.Application(middlewares=[_record, _errors, _guard])
    app[STATE] = state
    app.on_response_prepare.append(_add_headers)
    app.add_routes([*status.routes, *tenants.routes, *api.routes])
    return app


@web.middleware
async def _record(request: web.Request, handler: Handler) -> web.StreamResponse:
    RECORD.set(record := RequestRecord(request, request.app[STATE].metrics))
    code = CLIENT_LEFT
    try:
        response = await handler(request)
        code = response.status
        return response
    finally:
        polled = request.path in status.POLLED_PATHS and (code < 400 or code in (CLIENT_LEFT, 503))
        record.close(code, logged=not polled or request.method == "DELETE")


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as cause:
        error = as_api_error(cause)
        headers = _ERROR_HEADERS.get(error.status, {})
        if isinstance(cause, web.HTTPMethodNotAllowed):
            headers = {"Allow": cause.headers["Allow"]}
        # These form cycles, which would keep the request's body until a full collection.
        cause.__traceback__ = cause.__context__ = cause.__cause__ = None
    anthropic = request.path.startswith(api.MESSAGES_PATH) or "anthropic-version" in request.headers
    body = (anthropic_messages if anthropic else openai_common).error_body(error)
    return web.json_response(body, status=error.status, headers=headers)


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    state = request.app[STATE]
    access.check_host(request, state.options)
    access.check_origin(request, state.options)
    if request.method == "OPTIONS" and access.cors_headers(request, state.options):
        return web.Response(status=204)
    if request.path in status.OPEN_PATHS:
        return await handler(request)
    record, tenant = RECORD.get(), tenant_of(request)
    record.tenant, record.usage = short_name(tenant), state.accounts[tenant].usage
    return await (_in_queue(request, handler) if request.method == "POST" else handler(request))


async def _in_queue(request: web.Request, handler: Handler) -> web.StreamResponse:
    state, tenant, task = request.app[STATE], tenant_of(request), asyncio.current_task()
    account = state.accounts[tenant]
    if state.draining:
        raise ApiError(503, STOPPING)
    if account.erasing and not account.erasing.done():
        raise ApiError(503, "The tenant is being erased. Try again soon.")
    check_room(state.requests, tenant, 1, state.options.max_queue)  # Before a body takes memory.
    assert task is not None
    count(state.requests, tenant, 1)
    account.handlers.add(task)
    try:
        return await handler(request)
    finally:
        count(state.requests, tenant, -1)
        account.handlers.remove(task)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.update(access.cors_headers(request, request.app[STATE].options))

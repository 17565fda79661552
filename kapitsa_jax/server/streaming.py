"""Sends a generation's answer, whole or as server-sent events."""

import asyncio
import json

from aiohttp import web

from kapitsa_jax.chat.jobs import Update
from kapitsa_jax.protocols.answers import Answer
from kapitsa_jax.server.context import STATE
from kapitsa_jax.server.errors import as_api_error
from kapitsa_jax.server.generation import Generation
from kapitsa_jax.server.request_record import CLIENT_LEFT, RECORD
from kapitsa_jax.server.threads import in_thread

_MANY_SCORES = 2048  # An answer that echoes more is written on a thread.
_MOST_JOINED = 64  # Events in one write.
_LOW_WATER = 16 << 10  # Bytes. A transport that holds fewer makes no writer wait.


async def respond(
    request: web.Request, generation: Generation, answer: Answer, stream: bool
) -> web.StreamResponse:
    """A client that leaves cancels this, and with it the generation."""
    record = RECORD.get()
    record.follow(generation, answer.id)
    with generation:
        if stream:
            return await _Stream(request, generation, answer).send()
        while not generation.done:
            if update := await generation.next_update():
                record.note(update)
        await generation.settle_report()
        if sum(len(reply.scores) for reply in generation.replies) <= _MANY_SCORES:
            return web.json_response(answer.whole())
        # Unlike `dumps`, `iterencode` lets other threads run.
        text = await in_thread(lambda: "".join(json.JSONEncoder().iterencode(answer.whole())))
        return web.json_response(text=text)


class _EventResponse(web.StreamResponse):
    _send_headers_immediately = False  # They go with the first event, which saves a packet.


class _Stream:
    """A timer or a write costs more than making an event, so tokens share them where they can."""

    def __init__(self, request: web.Request, generation: Generation, answer: Answer) -> None:
        self._request = request
        self._options = request.app[STATE].options
        self._record = RECORD.get()
        self._generation = generation
        self._answer = answer
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        self._response = _EventResponse(headers={"Content-Type": "text/event-stream", **headers})
        self._unsent: list[str] = []
        self._loop = asyncio.get_running_loop()
        self._keep_alive_at = self._loop.time() + self._options.keep_alive_seconds
        self._timer = self._loop.call_at(self._keep_alive_at, self._check_silence)
        self._is_silent = False

    async def send(self) -> web.StreamResponse:
        try:
            self._answer.prepare()
            # Headers wait for the engine's first output, so that an early error is a plain 400.
            await self._send_from(await self._next())
        finally:
            self._timer.cancel()
        return self._response

    async def _send_from(self, first: Update | None) -> None:
        try:
            await self._response.prepare(self._request)
            await self._send_events(first)
        except (TimeoutError, ConnectionError):
            self._record.status = CLIENT_LEFT
            if self._request.transport is not None:
                self._request.transport.abort()

    async def _send_events(self, update: Update | None) -> None:
        answer, generation, unsent = self._answer, self._generation, self._unsent
        unsent.append(answer.start())
        try:
            while True:
                unsent.append(await self._event(update))
                if generation.done:
                    break
                if len(unsent) >= _MOST_JOINED or update is None or update.is_first:
                    await self._flush()
                update = await self._next()
            await self._flush()
            await generation.settle_report()
            unsent.append(answer.end())
        except (TimeoutError, ConnectionError):
            raise
        except Exception as cause:
            error = as_api_error(cause)
            self._record.status = error.status
            unsent.append(answer.error(error))
        await self._flush()

    async def _event(self, update: Update | None) -> str:
        if update is None:
            return self._answer.keep_alive()
        if update.is_first and len(update.reply.scores) > _MANY_SCORES:
            return await in_thread(self._answer.update, update)
        return self._answer.update(update)

    async def _next(self) -> Update | None:
        """None when a keep-alive is due. It sends what is unsent before it waits."""
        while True:
            if not self._generation.has_more:
                await self._flush()
            if update := await self._generation.next_update():
                self._record.note(update)
                return update
            if self._is_silent:
                self._is_silent = False
                return None

    def _check_silence(self) -> None:
        if self._keep_alive_at <= self._timer.when():  # Nothing was written since it was set.
            self._is_silent = True
            self._generation.wake()
            self._keep_alive_at = self._loop.time() + self._options.keep_alive_seconds
        self._timer = self._loop.call_at(self._keep_alive_at, self._check_silence)

    async def _flush(self) -> None:
        data, transport = "".join(self._unsent).encode(), self._request.transport
        self._unsent.clear()
        if not data:
            return
        if transport and transport.get_write_buffer_size() + len(data) < _LOW_WATER:
            await self._response.write(data)
        else:
            async with asyncio.timeout(self._options.stall_seconds):
                await self._response.write(data)
        self._keep_alive_at = self._loop.time() + self._options.keep_alive_seconds

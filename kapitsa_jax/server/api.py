"""The routes of the protocols. Each reads a body, starts a generation and sends the answer."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from kapitsa_jax.chat.conversation import Conversation
from kapitsa_jax.errors import RequestError
from kapitsa_jax.interface.requests import Tokens
from kapitsa_jax.protocols import stored_items
from kapitsa_jax.protocols.anthropic_messages import MessagesAnswer, MessagesInput, MessagesRequest
from kapitsa_jax.protocols.common import CacheOptions
from kapitsa_jax.protocols.errors import TOO_LONG, ApiError, FieldError
from kapitsa_jax.protocols.openai_chat import ChatAnswer, ChatInput, ChatRequest
from kapitsa_jax.protocols.openai_completions import CompletionRequest, TextAnswer
from kapitsa_jax.protocols.openai_responses import (
    ResponsesAnswer,
    ResponsesInput,
    ResponsesRequest,
    Turn,
    failed_stream,
)
from kapitsa_jax.protocols.tokens import DetokenizeRequest, TokenizeRequest
from kapitsa_jax.server.bodies import read_body
from kapitsa_jax.server.context import STATE, caller_of, generator_of, tenant_of
from kapitsa_jax.server.errors import as_api_error
from kapitsa_jax.server.stored_responses import StoredResponse
from kapitsa_jax.server.streaming import respond
from kapitsa_jax.server.threads import in_thread

MESSAGES_PATH = "/v1/messages"

routes = web.RouteTableDef()


@routes.post("/v1/chat/completions")
async def create_chat_completion(request: web.Request) -> web.StreamResponse:
    generator, (body, conversation) = generator_of(request), await _read(request, ChatRequest.parse)
    generation = await generator.chat(conversation, body.settings(caller_of(request)))
    answer = ChatAnswer(generator.model, generation, body)
    return await respond(request, generation, answer, body.stream)


@routes.post("/v1/completions")
async def create_completion(request: web.Request) -> web.StreamResponse:
    generator, body = generator_of(request), await read_body(request, CompletionRequest.parse)
    make_job = functools.partial(body.job, generator.model, caller_of(request))
    generation = generator.start(make_job() if body.is_quick else await in_thread(make_job))
    answer = TextAnswer(generator.model, generation, body)
    return await respond(request, generation, answer, body.stream)


@routes.post(MESSAGES_PATH)
async def create_message(request: web.Request) -> web.StreamResponse:
    generator = generator_of(request)
    body, conversation = await _read(request, MessagesRequest.parse)
    generation = await generator.chat(conversation, body.settings(caller_of(request)))
    answer = MessagesAnswer(generator.model.name, generation)
    return await respond(request, generation, answer, body.stream)


@routes.post(f"{MESSAGES_PATH}/count_tokens")
async def count_message_tokens(request: web.Request) -> web.Response:
    tokens = await _prompt_tokens(request, *await _read(request, MessagesInput.parse))
    return web.json_response({"input_tokens": len(tokens)})


@routes.post("/v1/responses")
async def create_response(request: web.Request) -> web.StreamResponse:
    generator = generator_of(request)
    body, turn, memory_only = await _read_turn(request, ResponsesRequest.parse)

    def save(response: dict[str, Any]) -> None:
        if body.store:
            items = stored_items.with_ids(turn.items + response["output"], response["id"])
            request.app[STATE].responses.put(
                tenant_of(request), StoredResponse(response, items, memory_only)
            )

    settings = dataclasses.replace(body.settings(caller_of(request)), memory_only=memory_only)
    try:
        generation = await generator.chat(turn.conversation, settings)
    except RequestError as error:
        if not (body.stream and error.code == TOO_LONG):
            raise
        # Codex compacts its history on this error only if it comes as an event.
        events = failed_stream(generator.model.name, body, as_api_error(error))
        return web.Response(text=events, content_type="text/event-stream")
    answer = ResponsesAnswer(generator.model, generation, body, turn, save)
    return await respond(request, generation, answer, body.stream)


@routes.post("/v1/responses/input_tokens")
async def count_response_tokens(request: web.Request) -> web.Response:
    body, turn, _ = await _read_turn(request, ResponsesInput.parse)
    tokens = await _prompt_tokens(request, body, turn.conversation)
    return web.json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})


@routes.get("/v1/responses/{id}")
async def retrieve_response(request: web.Request) -> web.Response:
    return web.json_response((await _stored(request, request.match_info["id"])).response)


@routes.get("/v1/responses/{id}/input_items")
async def list_input_items(request: web.Request) -> web.Response:
    query = stored_items.ItemsQuery.parse(dict(request.query))
    stored = await _stored(request, request.match_info["id"])
    return web.json_response(query.page(stored.response, stored.items))


@routes.delete("/v1/responses/{id}")
async def delete_response(request: web.Request) -> web.Response:
    id = (await _stored(request, request.match_info["id"])).response["id"]
    await _from_disk(request, request.app[STATE].responses.delete(tenant_of(request), id))
    return web.json_response({"id": id, "object": "response", "deleted": True})


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    def parse(value: dict[str, Any]) -> ChatInput | TokenizeRequest:
        return (TokenizeRequest if value.get("messages") is None else ChatInput).parse(value)

    generator, body = generator_of(request), await read_body(request, parse)
    if isinstance(body, ChatInput):
        tokens = await _prompt_tokens(request, body, await in_thread(body.conversation))
    else:
        salt = body.salt(caller_of(request))
        tokens = await in_thread(body.encode, generator.model, body.prompt, salt)
    context = generator.link.capacity.max_context
    return web.json_response(
        {"tokens": tokens.tolist(), "count": len(tokens), "max_model_len": context}
    )


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    generator, body = generator_of(request), await read_body(request, DetokenizeRequest.parse)
    tokenizer, ids = (
        generator.model.tokenizer,
        await in_thread(body.ids, generator.link.capacity.vocab_size),
    )
    if len(ids) > tokenizer.limit:
        raise FieldError("tokens", f"may have at most {tokenizer.limit} entries")
    return web.json_response({"prompt": await in_thread(tokenizer.decode, ids)})


async def _prompt_tokens(
    request: web.Request, body: CacheOptions, conversation: Conversation
) -> Tokens:
    return await generator_of(request).tokens(conversation, body.salt(caller_of(request)))


async def _read[B: ChatInput | MessagesInput](
    request: web.Request, parse: Callable[[dict[str, Any]], B]
) -> tuple[B, Conversation]:
    return await read_body(request, lambda value: (body := parse(value), body.conversation()))


async def _read_turn[B: ResponsesInput](
    request: web.Request, parse: Callable[[dict[str, Any]], B]
) -> tuple[B, Turn, bool]:
    """Also says whether the turn holds anything that must stay off the disk."""
    value, ids = await read_body(request, lambda value: (value, stored_items.references(value)))
    found: dict[str, dict[str, Any]] = {}
    memory_only = False
    for id in ids:
        if id not in found and (stored := await _find(request, stored_items.response_of(id))):
            found |= {item["id"]: item for item in stored.items}
            memory_only |= stored.memory_only
        if id not in found:
            raise stored_items.not_stored(id)
    body = await in_thread(lambda: parse(stored_items.resolved(value, found)))
    previous = body.previous_response_id
    earlier = StoredResponse({}, []) if previous is None else await _stored(request, previous)
    turn = await in_thread(body.turn, earlier.items)
    return body, turn, memory_only or earlier.memory_only or body.memory_only


async def _stored(request: web.Request, id: str) -> StoredResponse:
    if (stored := await _find(request, id)) is None:
        raise ApiError(404, f"No response {id[:80]!r} is stored.", "previous_response_not_found")
    return stored


async def _find(request: web.Request, id: str) -> StoredResponse | None:
    return await _from_disk(request, request.app[STATE].responses.get(tenant_of(request), id))


async def _from_disk[T](request: web.Request, result: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(result, request.app[STATE].options.stall_seconds)
    except OSError:  # TimeoutError is one.
        raise ApiError(503, "The disk that holds stored responses has failed.") from None

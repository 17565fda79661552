"""`/tokenize` and `/detokenize`."""

import asyncio

from aiohttp import web

from kapitsa_jax.server.context import generator_of, read_body
from kapitsa_jax.server.openai_chat import read_conversation
from kapitsa_jax.server.openai_completions import prompt_tokens
from kapitsa_jax.server.settings import caller_of, read_salt

routes = web.RouteTableDef()


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    generator, body = generator_of(request), await read_body(request)
    salt = read_salt(caller_of(request), body)
    if "messages" in body:
        tokens = (await generator.prompt(read_conversation(body), salt)).tokens
    else:
        text = body.string("prompt")
        tokens = await asyncio.to_thread(prompt_tokens, generator.model, body, text, salt)
    context = generator.link.capacity.max_context
    return web.json_response(
        {"tokens": tokens.tolist(), "count": len(tokens), "max_model_len": context}
    )


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    generator, body = generator_of(request), await read_body(request)
    size, tokens = generator.link.capacity.vocab_size, body.array("tokens")
    if "tokens" not in body or not all(type(id) is int and 0 <= id < size for id in tokens):
        body.fail("tokens", f"must be an array of token ids from 0 to {size - 1}")
    text = await asyncio.to_thread(generator.model.tokenizer.decode, tokens)
    return web.json_response({"prompt": text})

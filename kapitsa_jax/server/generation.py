"""Runs prompts and conversations on the engine, and streams their replies."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from kapitsa_jax.cache.keys import BLOCK_TOKENS, salt_tenant
from kapitsa_jax.chat.conversation import Conversation, Message
from kapitsa_jax.chat.jobs import GenerationSettings, Job, Replies, Update, chat_job
from kapitsa_jax.chat.model import ChatModel
from kapitsa_jax.chat.prompts import Prompt, build_next_prefix, build_prompt
from kapitsa_jax.errors import RequestError
from kapitsa_jax.interface.checks import check_request
from kapitsa_jax.interface.requests import Output, Request, Tokens, new_id
from kapitsa_jax.server.accounts import check_room
from kapitsa_jax.server.link import EngineLink, Inbox
from kapitsa_jax.server.options import ServerOptions
from kapitsa_jax.server.threads import in_thread

_SHORT_PROMPT = 8192  # Tokens. Explaining its miss takes a few milliseconds.


class Generation(Replies):
    """Replies on their way from the engine. Leaving it as a context cancels the rest."""

    def __init__(self, link: EngineLink, job: Job, model: ChatModel) -> None:
        super().__init__(job, model, link.capacity)
        self.requests = [dataclasses.replace(r, group=self.requests[0].id) for r in self.requests]
        self.when_done: Callable[[], None] = lambda: None
        self.messages: Sequence[Message] = ()  # Those of the prompt, if it is a conversation.
        self.inbox: Inbox = asyncio.Queue()
        self._link = link
        self._explaining: asyncio.Task[None] | None = None
        # A prompt's first choice brings the scores that all echo, so the others' outputs wait.
        scored = range(len(job.prompts) * job.settings.score_prompt)
        self._held: dict[int, list[Output]] = {prompt: [] for prompt in scored}
        self._released = collections.deque[Output]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._link.cancel(list(self.unfinished))
        if self._explaining:
            self._explaining.cancel()

    @property
    def done(self) -> bool:
        return not self.unfinished

    async def settle_report(self) -> None:
        """A long conversation's miss is explained only if that ended before the reply did."""
        if self._explaining and self.prompt_tokens <= _SHORT_PROMPT:
            await self._explaining

    @property
    def has_more(self) -> bool:
        """Whether `next_update` would return at once."""
        return bool(self._released) or not self.inbox.empty()

    def wake(self) -> None:
        self.inbox.put_nowait(None)

    async def next_update(self) -> Update | None:
        """None after `wake`, or for an output that changes nothing yet."""
        output = self._released.popleft() if self._released else await self.inbox.get()
        if isinstance(output, Exception):
            raise output
        # After a stop string, outputs still come until the engine sees the cancellation.
        if output is None or output.request not in self.unfinished or self._holds_back(output):
            return None
        update = self.take(output)
        if output.reuse and output.reuse.explanation.diverged and update.reply.index == 0:
            self._explaining = asyncio.create_task(self._explain(output.reuse.explanation.matched))
        if update.is_last:
            self._link.cancel([output.request])
            if self.done:
                self.when_done()
        return update

    def _holds_back(self, output: Output) -> bool:
        prompt, choice = divmod(self.unfinished[output.request].index, self.settings.n)
        if prompt not in self._held:
            return False
        if choice:
            self._held[prompt].append(output)
        else:
            self._released += self._held.pop(prompt)
        return bool(choice)

    async def _explain(self, matched: int) -> None:
        """Finds the messages in the first block that differs from a cached prompt's."""
        if not (messages := self.messages):
            return
        span = (matched, matched + BLOCK_TOKENS)
        with contextlib.suppress(RequestError):  # The search renders an edited conversation.
            found = await in_thread(self.prompts[0].messages_within, *span, len(messages))
            self.diverged_in = [{"index": index, "role": messages[index].role} for index in found]


class Generator:
    def __init__(self, model: ChatModel, link: EngineLink, options: ServerOptions) -> None:
        self.model = model
        self.link = link
        self._options = options
        self._prefills: dict[asyncio.Task[None], str] = {}  # Each with its tenant.
        # Prompts with images have their own threads, so that they never hold up text.
        self._image_threads = ThreadPoolExecutor(16, "prompt")
        model.adapt(link.capacity)
        self._counter = dataclasses.replace(model, images=model.images and model.images.measuring())

    async def prompt(self, conversation: Conversation, salt: str) -> Prompt:
        return await self._build(build_prompt, self.model, conversation, salt)

    async def tokens(self, conversation: Conversation, salt: str) -> Tokens:
        """Decodes no image."""
        return (await self._build(build_prompt, self._counter, conversation, salt)).tokens

    def start(self, job: Job) -> Generation:
        if (most := self._options.max_new_tokens) is not None:
            asked = most if job.settings.max_tokens is None else job.settings.max_tokens
            settings = dataclasses.replace(job.settings, max_tokens=min(asked, most))
            job = dataclasses.replace(job, settings=settings)
        generation, tenant = Generation(self.link, job, self.model), salt_tenant(job.settings.salt)
        check_room(self.link.loads, tenant, len(generation.requests), self._options.max_queue)
        self.link.submit(generation.requests, generation.inbox)
        return generation

    async def chat(self, conversation: Conversation, settings: GenerationSettings) -> Generation:
        job = await self._build(chat_job, self.model, conversation, settings)
        generation = self.start(job)
        generation.messages = conversation.messages
        if settings.n == 1 and settings.max_tokens != 0 and conversation.ending == "reply":
            generation.when_done = lambda: self._prepare_next_turn(conversation, generation)
        return generation

    async def erase(self, tenant: str) -> bool:
        """Drops all that is cached for a tenant. False if some of its files may be left."""
        for task in [task for task, owner in self._prefills.items() if owner == tenant]:
            task.cancel()
        erased = await self.link.erase(tenant)
        self.model.tokenizer.erase(tenant)
        if self.model.images:
            self.model.images.erase(tenant)
        return erased

    async def _build[T](
        self, build: Callable[..., T], model: ChatModel, conversation: Conversation, *rest: Any
    ) -> T:
        if defaults := dict(self._options.template_variables):
            if conversation.effort:  # It only fills a variable that is not set.
                defaults.pop("reasoning_effort", None)
            variables = {**defaults, **conversation.variables}
            conversation = dataclasses.replace(conversation, variables=variables)
        threads = self._image_threads if any(m.images for m in conversation.messages) else None
        return await in_thread(build, model, conversation, *rest, on=threads)

    def _prepare_next_turn(self, conversation: Conversation, generation: Generation) -> None:
        reply = generation.replies[0].as_message()
        task = asyncio.create_task(self._prefill(conversation, reply, generation.requests[0]))
        self._prefills[task] = salt_tenant(generation.settings.salt)
        task.add_done_callback(self._prefills.pop)

    async def _prefill(self, conversation: Conversation, reply: Message, last: Request) -> None:
        """Caches the reply as the next turn will render it. If that fails, the next turn does."""
        with contextlib.suppress(RequestError):
            prefix = await self._build(
                build_next_prefix, self.model, conversation, reply, last.salt
            )
            hints = (*last.hints, last.stable_length or 0)
            request = Request(
                id=new_id(),
                prompt=prefix.tokens,
                max_tokens=0,
                salt=last.salt,
                hints=tuple(hint for hint in hints if 0 < hint < len(prefix.tokens)),
                background=True,
                memory_only=last.memory_only,
                images=prefix.images,
            )
            check_request(request, self.link.capacity)
            self.link.prefill_when_idle(request)

"""POST /v1/chat/completions, /v1/completions, /tokenize and /detokenize."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from stapes.errors import InvalidRequestError
from stapes.generation.messages import ChatOptions
from stapes.generation.outputs import CompletionOutput
from stapes.generation.params import MOST_LOGPROBS, SamplingParams
from stapes.generation.prompts import TOKEN_BYTES, Prompt, check_ids, check_size
from stapes.server.protocol.body import Body
from stapes.server.protocol.completions import ChatShape, CompletionShape, Shape
from stapes.server.responses import Connection, Exchange
from stapes.server.state import Service
from stapes.utils import checks
from stapes.utils.threads import off_loop

Handler = Callable[[Service, Body, Connection], Awaitable[None]]


def completion_routes(service: Service) -> APIRouter:
    router = APIRouter()

    def add(path: str, handle: Handler) -> None:
        async def answer(body: Body, connection: Connection) -> None:
            service.names.check(body.take("model", checks.text))
            await handle(service, body, connection)

        @router.post(path)
        async def route(request: Request) -> Response:
            body = await Body.of(request, service.limits)
            return Exchange(lambda connection: connection.while_open(answer(body, connection)))

    add("/v1/chat/completions", _chat)
    add("/v1/completions", _complete)
    add("/tokenize", _tokenize)
    add("/detokenize", _detokenize)
    return router


@dataclass(frozen=True)
class _Streaming:
    final_usage: bool
    running_usage: bool


def _take_streaming(body: Body) -> _Streaming | None:
    options = body.take("stream_options", default={})
    if not isinstance(options, dict):
        raise checks.refusal("stream_options", "an object", options)
    inner = Body(options)
    usage = [inner.take(name, checks.boolean, False) for name in ("include_usage", "continuous_usage_stats")]
    inner.finish()
    if body.take("stream", checks.boolean):
        return _Streaming(*usage)
    if any(usage):
        raise InvalidRequestError("stream_options needs stream=true", param="stream_options")
    return None


def _take_conversation(service: Service, body: Body) -> Callable[[], Awaitable[Prompt]]:
    messages, options = body.take("messages"), ChatOptions(**body.take_all(ChatOptions))
    special = body.take("add_special_tokens", checks.boolean, False)
    return partial(
        service.generator.prompts.from_messages, messages, options, body.caller, add_special_tokens=special
    )


async def _chat(service: Service, body: Body, connection: Connection) -> None:
    listed, likeliest = (
        body.take("logprobs", checks.boolean),
        body.take("top_logprobs", checks.number(int, 0, MOST_LOGPROBS), 0),
    )
    if likeliest and not listed:
        raise InvalidRequestError("top_logprobs needs logprobs=true", param="top_logprobs")
    chosen = {"max_tokens": None, "logprobs": likeliest if listed else None} | body.take_all(SamplingParams)
    chosen["max_tokens"] = body.take("max_completion_tokens", checks.number(int, 1), chosen["max_tokens"])
    params = await body.off_loop(partial(service.generator.default_params, **chosen))
    streaming = _take_streaming(body)
    _check_choices(service, params.n, "n")
    build = _take_conversation(service, body)
    body.finish()
    shape = ChatShape(service.names.first, service.generator.prompts.model.tokenizer, params)
    await _answer(service, body, [await build()], "messages", params, shape, streaming, connection)


async def _complete(service: Service, body: Body, connection: Connection) -> None:
    params = await body.off_loop(partial(service.generator.default_params, **body.take_all(SamplingParams)))
    streaming = _take_streaming(body)
    texts, tensors = body.take("prompt") or [], body.take("prompt_embeds") or []
    special = body.take("add_special_tokens", checks.boolean, True)
    body.finish()
    is_one = not isinstance(texts, list) or (texts and isinstance(texts[0], int))
    texts, tensors = [texts] if is_one else texts, tensors if isinstance(tensors, list) else [tensors]
    _check_choices(service, (len(texts) + len(tensors)) * params.n, "prompt")
    inputs = [{"prompt_embeds": saved} for saved in tensors]
    inputs += [{"prompt_token_ids" if isinstance(p, list) else "prompt": p} for p in texts]
    if not inputs:
        raise InvalidRequestError("give a prompt or prompt_embeds", param="prompt")
    prompts = []
    for given in inputs:
        prompts.append(
            await service.generator.prompts.from_input(given, body.caller, add_special_tokens=special)
        )
        if "prompt_embeds" in given:
            check_size(prompts, params.n, "prompt_embeds", service.limits)
    shape = CompletionShape(service.names.first, service.generator.prompts.model.tokenizer, params)
    await _answer(service, body, prompts, "prompt", params, shape, streaming, connection)


def _check_choices(service: Service, count: int, param: str) -> None:
    service.limits.check("max_choices", count, "a request may ask for at most {} choices", param)


async def _answer(
    service: Service,
    body: Body,
    prompts: list[Prompt],
    param: str,
    params: SamplingParams,
    shape: Shape,
    streaming: _Streaming | None,
    connection: Connection,
) -> None:
    share = body.caller.share
    requests = await body.off_loop(partial(service.generator.requests, prompts, params, param, share))
    if streaming:
        await connection.stream(
            _frames(service.generator.stream(requests, params, share), prompts, shape, streaming)
        )
        return
    outputs = await service.generator.samples(requests, params, share)
    tokens = sum(len(output.token_ids) for output in outputs)
    rest = {"usage": _usage(prompts, tokens), "warnings": _warnings(prompts)}

    def reply() -> Response:
        # A choice at a time, since each call holds the interpreter lock.
        choices = [msgspec.Raw(msgspec.json.encode(shape.whole(output))) for output in outputs]
        return _json_reply({**shape.head, "choices": choices, **rest})

    await connection.reply(await off_loop(tokens * (1 + (params.logprobs or 0)), reply))


def _json_reply(value: dict[str, Any]) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


async def _frames(
    parts: AsyncGenerator[CompletionOutput], prompts: list[Prompt], shape: Shape, streaming: _Streaming
) -> AsyncGenerator[dict[str, Any]]:
    head, tokens = shape.head | {"object": shape.chunk_object}, 0
    first = {"warnings": _warnings(prompts)}
    async with aclosing(parts):
        async for part in parts:
            tokens += len(part.token_ids)
            usage = {"usage": _usage(prompts, tokens)} if streaming.running_usage else {}
            yield {**head, "choices": [shape.part(part)], **usage, **first}
            first = {}
    if streaming.final_usage:
        yield {**head, "choices": [], "usage": _usage(prompts, tokens)}


def _usage(prompts: list[Prompt], generated: int) -> dict[str, Any]:
    given = sum(prompt.positions for prompt in prompts)
    return {
        "prompt_tokens": given,
        "completion_tokens": generated,
        "total_tokens": given + generated,
        "prompt_tokens_details": {"audio_tokens": sum(prompt.audio_positions for prompt in prompts)},
    }


def _warnings(prompts: list[Prompt]) -> list[str]:
    return [warning for prompt in prompts for warning in prompt.warnings]


async def _tokenize(service: Service, body: Body, connection: Connection) -> None:
    tokenizer = service.generator.prompts.model.tokenizer
    as_text = body.take("return_token_strs", checks.boolean)
    if (text := body.take("prompt", checks.text)) is not None:
        special = body.take("add_special_tokens", checks.boolean, True)
        body.finish()
        tokens = await body.off_loop(partial(tokenizer.encode, text, special))
        count = len(tokens)
    else:
        build = _take_conversation(service, body)
        body.finish()
        prompt = await build()
        tokens, count = prompt.token_ids, prompt.positions
    body.caller.share.take(TOKEN_BYTES * len(tokens))
    strings = await body.off_loop(partial(tokenizer.convert_ids_to_tokens, tokens)) if as_text else None
    limit = service.transcriber.engine.info.max_model_len
    await connection.reply(
        _json_reply({"count": count, "max_model_len": limit, "tokens": tokens, "token_strs": strings})
    )


async def _detokenize(service: Service, body: Body, connection: Connection) -> None:
    tokens = await body.off_loop(partial(checks.token_ids, "tokens", body.take("tokens")))
    body.finish()
    check_ids(tokens, service.generator.vocab_size, "tokens")
    text = await body.off_loop(partial(service.generator.prompts.model.tokenizer.decode, tokens))
    await connection.reply(_json_reply({"prompt": text}))

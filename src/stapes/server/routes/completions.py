"""POST /v1/chat/completions, /v1/completions, /tokenize and /detokenize."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError
from stapes.generation.messages import ChatOptions
from stapes.generation.outputs import CompletionOutput
from stapes.generation.params import MAX_LOGPROBS, SamplingParams
from stapes.generation.prompts import TOKEN_BYTES, Prompt, check_ids, check_size
from stapes.server.protocol.body import Body
from stapes.server.protocol.completions import ChatShape, CompletionShape, Shape
from stapes.server.query import refuse_query
from stapes.server.registry import ServedModel
from stapes.server.responses import Connection, Exchange
from stapes.server.state import state_of
from stapes.utils import checks
from stapes.utils.threads import off_loop

Handler = Callable[[ServedModel, RequestLimits, Body, Connection], Coroutine[Any, Any, None]]

router = APIRouter(dependencies=[Depends(refuse_query)])


async def _respond(request: Request, handle: Handler) -> Response:
    state = state_of(request)
    body = await Body.of(request, state.limits)
    model = state.registry.get(body.take("model", checks.text))
    return Exchange(lambda connection: connection.while_open(handle(model, state.limits, body, connection)))


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    return await _respond(request, _chat)


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    return await _respond(request, _complete)


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return await _respond(request, _tokenize)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return await _respond(request, _detokenize)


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


def _take_conversation(model: ServedModel, body: Body) -> Callable[[], Awaitable[Prompt]]:
    messages, options = body.take("messages"), ChatOptions.parse(body.take_all(ChatOptions.model_fields))
    special = body.take("add_special_tokens", checks.boolean, False)
    return partial(
        model.generator.prompts.from_messages, messages, options, body.caller, add_special_tokens=special
    )


async def _chat(model: ServedModel, limits: RequestLimits, body: Body, connection: Connection) -> None:
    listed, likeliest = (
        body.take("logprobs", checks.boolean),
        body.take("top_logprobs", checks.number(int, 0, MAX_LOGPROBS), 0),
    )
    if likeliest and not listed:
        raise InvalidRequestError("top_logprobs needs logprobs=true", param="top_logprobs")
    chosen = {"max_tokens": None, "logprobs": likeliest if listed else None} | body.take_all(
        SamplingParams.__dataclass_fields__
    )
    chosen["max_tokens"] = body.take("max_completion_tokens", checks.number(int, 1), chosen["max_tokens"])
    params = await body.off_loop(partial(model.generator.default_params, **chosen))
    streaming = _take_streaming(body)
    _check_choices(limits, params.n, "n")
    build = _take_conversation(model, body)
    body.finish()
    shape = ChatShape(model.name, model.generator.prompts.model.tokenizer, params)
    await _answer(model, body, [await build()], "messages", params, shape, streaming, connection)


async def _complete(model: ServedModel, limits: RequestLimits, body: Body, connection: Connection) -> None:
    params = await body.off_loop(
        partial(model.generator.default_params, **body.take_all(SamplingParams.__dataclass_fields__))
    )
    streaming = _take_streaming(body)
    texts, tensors = body.take("prompt") or [], body.take("prompt_embeds") or []
    special = body.take("add_special_tokens", checks.boolean, True)
    body.finish()
    is_one = not isinstance(texts, list) or (texts and isinstance(texts[0], int))
    texts, tensors = [texts] if is_one else texts, tensors if isinstance(tensors, list) else [tensors]
    _check_choices(limits, (len(texts) + len(tensors)) * params.n, "prompt")
    inputs = [{"prompt_embeds": saved} for saved in tensors]
    inputs += [{"prompt_token_ids" if isinstance(p, list) else "prompt": p} for p in texts]
    if not inputs:
        raise InvalidRequestError("give a prompt or prompt_embeds", param="prompt")
    prompts = []
    for given in inputs:
        prompts.append(
            await model.generator.prompts.from_input(given, body.caller, add_special_tokens=special)
        )
        if "prompt_embeds" in given:
            check_size(prompts, params.n, "prompt_embeds", limits)
    shape = CompletionShape(model.name, model.generator.prompts.model.tokenizer, params)
    await _answer(model, body, prompts, "prompt", params, shape, streaming, connection)


def _check_choices(limits: RequestLimits, count: int, param: str) -> None:
    limits.check("max_choices", count, "a request may ask for at most {} choices", param)


async def _answer(
    model: ServedModel,
    body: Body,
    prompts: list[Prompt],
    param: str,
    params: SamplingParams,
    shape: Shape,
    streaming: _Streaming | None,
    connection: Connection,
) -> None:
    share = body.caller.share
    requests = await body.off_loop(partial(model.generator.requests, prompts, params, param, share))
    if streaming:
        await connection.stream(
            _frames(model.generator.stream(requests, params, share), prompts, shape, streaming)
        )
        return
    outputs = await model.generator.samples(requests, params, share)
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


async def _tokenize(model: ServedModel, limits: RequestLimits, body: Body, connection: Connection) -> None:
    tokenizer = model.generator.prompts.model.tokenizer
    as_text = body.take("return_token_strs", checks.boolean)
    if (text := body.take("prompt", checks.text)) is not None:
        special = body.take("add_special_tokens", checks.boolean, True)
        body.finish()
        tokens = await body.off_loop(partial(tokenizer.encode, text, special))
        count = len(tokens)
    else:
        build = _take_conversation(model, body)
        body.finish()
        prompt = await build()
        tokens, count = prompt.token_ids, prompt.positions
    body.caller.share.take(TOKEN_BYTES * len(tokens))
    strings = await body.off_loop(partial(tokenizer.convert_ids_to_tokens, tokens)) if as_text else None
    limit = model.engine.info.max_model_len
    await connection.reply(
        _json_reply({"count": count, "max_model_len": limit, "tokens": tokens, "token_strs": strings})
    )


async def _detokenize(model: ServedModel, limits: RequestLimits, body: Body, connection: Connection) -> None:
    tokens = await body.off_loop(partial(checks.token_ids, "tokens", body.take("tokens")))
    body.finish()
    check_ids(tokens, model.generator.vocab_size, "tokens")
    text = await body.off_loop(partial(model.generator.prompts.model.tokenizer.decode, tokens))
    await connection.reply(_json_reply({"prompt": text}))

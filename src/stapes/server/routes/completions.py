"""POST /v1/chat/completions, /v1/completions, /tokenize and /detokenize."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response

from stapes.config.limits import RequestLimits
from stapes.config.validation import Text, validate
from stapes.errors import InvalidRequestError
from stapes.generation.params import SamplingParams
from stapes.generation.prompts import TOKEN_BYTES, Caller, Prompt, check_ids, check_size
from stapes.server import openapi
from stapes.server.json_body import read_json_object
from stapes.server.protocol import completion_replies as replies
from stapes.server.protocol.completions import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    DetokenizeResponse,
    GenerationRequest,
    TokenizeChatRequest,
    TokenizeResponse,
    TokenizeTextRequest,
    parse_tokenize_request,
)
from stapes.server.query import refuse_query
from stapes.server.request_context import share_of
from stapes.server.responses import DeferredResponse, Responder, json_response
from stapes.server.served_model import ServedModel
from stapes.server.state import state_of
from stapes.utils.threads import off_loop

T = TypeVar("T")

router = APIRouter(tags=["Text"], dependencies=[Depends(refuse_query)])


@router.post(
    "/v1/chat/completions",
    openapi_extra=openapi.operation(
        "The model's answers, or with `stream` their events.",
        openapi.json_content(replies.ChatCompletionResponse)
        | openapi.event_content(replies.ChatCompletionChunk),
        body=openapi.json_content(ChatCompletionRequest),
        errors=openapi.POST_ERRORS,
    ),
)
async def create_chat_completion(request: Request) -> Response:
    """Answers a conversation, which may hold audio. Whisper cannot chat."""
    return await _handle(request, ChatCompletionRequest.parse, _chat)


@router.post(
    "/v1/completions",
    openapi_extra=openapi.operation(
        "The continuations, or with `stream` their events.",
        openapi.json_content(replies.CompletionResponse) | openapi.event_content(replies.CompletionChunk),
        body=openapi.json_content(CompletionRequest),
        errors=openapi.POST_ERRORS,
    ),
)
async def create_completion(request: Request) -> Response:
    """Continues text, token ids or embeddings."""
    return await _handle(request, CompletionRequest.parse, _complete)


@router.post(
    "/tokenize",
    openapi_extra=openapi.operation(
        "The tokens.",
        openapi.json_content(TokenizeResponse),
        body=openapi.json_content(TokenizeTextRequest, TokenizeChatRequest),
        errors=openapi.POST_ERRORS,
    ),
)
async def tokenize(request: Request) -> Response:
    """Turns a text or a conversation into the model's tokens."""
    return await _handle(request, parse_tokenize_request, _tokenize)


@router.post(
    "/detokenize",
    openapi_extra=openapi.operation(
        "The text.",
        openapi.json_content(DetokenizeResponse),
        body=openapi.json_content(DetokenizeRequest),
        errors=openapi.POST_ERRORS,
    ),
)
async def detokenize(request: Request) -> Response:
    """Turns the model's tokens into text."""
    return await _handle(request, DetokenizeRequest.parse, _detokenize)


@dataclass(frozen=True)
class _Context:
    """What a handler works with, besides the body."""

    model: ServedModel
    limits: RequestLimits
    caller: Caller
    responder: Responder

    async def off_loop(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Runs work that grows with the body on a thread."""
        return await off_loop(self.caller.size, partial(function, *args, **kwargs))

    def check_num_choices(self, count: int, param: str) -> None:
        self.limits.check("max_choices", count, "a request may ask for at most {} choices", param)


async def _handle(
    request: Request,
    parse: Callable[[dict[str, Any]], T],
    handler: Callable[[_Context, T], Coroutine[Any, Any, None]],
) -> Response:
    """Reads and validates the body, and then runs the handler for as long as the client stays."""
    state = state_of(request)
    fields, size = await read_json_object(request, state.limits)
    entry = state.registry.get(validate(Text | None, "model", fields.get("model")))
    caller = Caller(share_of(request), size)

    async def run(responder: Responder) -> None:
        async with state.registry.use(entry) as model:
            context = _Context(model, state.limits, caller, responder)
            await handler(context, await context.off_loop(parse, fields))

    return DeferredResponse(lambda responder: responder.run_until_disconnect(run(responder)))


async def _chat(context: _Context, body: ChatCompletionRequest) -> None:
    generator = context.model.generator
    params = await context.off_loop(generator.default_params, **body.sampling_fields())
    context.check_num_choices(params.n, "n")
    prompt = await generator.prompts.from_messages(
        body.messages, body, context.caller, add_special_tokens=body.add_special_tokens
    )
    await _generate(context, body, [prompt], "messages", params, replies.ChatReplyBuilder)


async def _complete(context: _Context, body: CompletionRequest) -> None:
    generator = context.model.generator
    params = await context.off_loop(generator.default_params, **body.sampling_fields())
    if not body.num_prompts:
        raise InvalidRequestError("give a prompt or prompt_embeds", "prompt")
    context.check_num_choices(body.num_prompts * params.n, "prompt")
    prompts = []
    for given in body.inputs():
        prompts.append(
            await generator.prompts.from_input(
                given, context.caller, add_special_tokens=body.add_special_tokens
            )
        )
        if "prompt_embeds" in given:  # Checked after each, so that too many are never all in memory.
            check_size(prompts, params.n, "prompt_embeds", context.limits)
    await _generate(context, body, prompts, "prompt", params, replies.CompletionReplyBuilder)


async def _generate(
    context: _Context,
    body: GenerationRequest,
    prompts: list[Prompt],
    prompt_param: str,
    params: SamplingParams,
    builder_type: type[replies.ReplyBuilder],
) -> None:
    """Samples from the prompts, and sends the reply. `prompt_param` is the field that they came from."""
    generator, share = context.model.generator, context.caller.share
    builder = builder_type(context.model.name, generator.prompts.model.tokenizer, prompts, params)
    requests = await context.off_loop(
        generator.make_requests, prompts, params, prompt_param, share, body.priority
    )
    if body.stream:
        events = builder.events(generator.stream(requests, params, share), body.stream_options)
        await context.responder.stream(events)
        return
    outputs = await generator.run_all(requests, params, share)
    num_entries = sum(len(output.token_ids) for output in outputs) * (1 + (params.logprobs or 0))
    await context.responder.send(await off_loop(num_entries, partial(builder.response, outputs)))


async def _tokenize(context: _Context, body: TokenizeTextRequest | TokenizeChatRequest) -> None:
    prompts = context.model.generator.prompts
    tokenizer = prompts.model.tokenizer
    if isinstance(body, TokenizeTextRequest):
        tokens = await context.off_loop(tokenizer.encode, body.prompt, body.add_special_tokens)
        count = len(tokens)
    else:
        prompt = await prompts.from_messages(
            body.messages, body, context.caller, add_special_tokens=body.add_special_tokens
        )
        tokens, count = prompt.token_ids, prompt.positions
    context.caller.share.take(TOKEN_BYTES * len(tokens))
    reply: TokenizeResponse = {
        "count": count,
        "max_model_len": context.model.engine.info.max_model_len,
        "tokens": tokens,
        "token_strs": None,
    }
    if body.return_token_strs:
        reply["token_strs"] = await context.off_loop(tokenizer.convert_ids_to_tokens, tokens)
    await context.responder.send(json_response(reply))


async def _detokenize(context: _Context, body: DetokenizeRequest) -> None:
    generator = context.model.generator
    check_ids(body.tokens, generator.vocab_size, "tokens")
    text = await context.off_loop(generator.prompts.model.tokenizer.decode, body.tokens)
    await context.responder.send(json_response(DetokenizeResponse(prompt=text)))

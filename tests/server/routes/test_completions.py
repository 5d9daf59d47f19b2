"""Chat, completions and the tokenizer's routes, on a server started with vLLM's flags."""

import json
import pickle
import re

import numpy as np
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.audio.media import tone
from tests.server.chat_parts import audio, encoded, saved_tensor, user
from tests.server.running import post, serving, serving_in_process
from tests.spoken import wav_bytes

VLLM_FLAGS = [
    *("--dtype", "bfloat16", "--tensor-parallel-size", "1", "--max-model-len", "4096"),
    *(
        "--gpu-memory-utilization",
        "0.85",
        "-cc",
        '{"inductor_compile_config":{"benchmark_combo_kernel":false}}',
    ),
    *("--trust-remote-code", "--limit-mm-per-prompt", '{"audio":1}'),
]
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def server(saved, tmp_path_factory):
    more = ["--enforce-eager", "--enable-prompt-embeds", "--enable-mm-embeds", "--served-model-name", "m"]
    folder = tmp_path_factory.mktemp("completions")
    with serving_in_process(folder, saved("qwen2-audio")[0], *VLLM_FLAGS, *more) as running:
        yield running


def chat(server, *parts, **fields):
    return server.client.chat.completions.create(messages=user(*parts), **GREEDY | fields)


def test_a_clip_of_35_seconds_is_heard_whole(server):
    samples = tone(35)
    whole = ChatCompletion.model_validate(
        chat(server, audio(samples), "What is this?", logprobs=True).to_dict()
    )
    assert whole.usage.prompt_tokens_details.audio_tokens == 875
    samples[-80000:] = tone(5, hertz=900)
    assert (
        chat(server, audio(samples), "What is this?", logprobs=True).choices[0].logprobs
        != whole.choices[0].logprobs
    )
    assert chat(server, "And now?").choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen2-audio", ["MODEL", *VLLM_FLAGS]),
        (
            "fun-asr",
            ["--model", "MODEL", "--gpu-memory-utilization", "0.5", "--dtype", "fp32", "--hub", "hf"],
        ),
    ],
)
@pytest.mark.slow
def test_it_starts_without_enforce_eager_and_in_funasrs_form(saved, tmp_path, name, flags):
    with serving(tmp_path, *(saved(name)[0] if flag == "MODEL" else flag for flag in flags)) as server:
        assert "gpu_memory_utilization has no effect" in server.log.read_text()
        assert post(server, repetition_penalty="1.3", max_completion_tokens="9", fallback="false").json()[
            "text"
        ]
        reply = server.http.post(
            "/v1/chat/completions", json={"messages": user(audio(tone(1))), "max_tokens": 2}
        )
        assert (
            reply.json()["usage"]["prompt_tokens_details"]["audio_tokens"]
            == {"qwen2-audio": 25, "fun-asr": 3}[name]
        )


def test_a_stream_joins_to_the_whole_reply(server):
    fields = {"n": 2, "temperature": 1, "seed": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, audio(tone(1)), **fields)
    stream = chat(server, audio(tone(1)), **fields, stream=True, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.delta.role for part in own[:2]] == ["assistant", None]
        assert own[-1].finish_reason == choice.finish_reason
        assert all(len(entry.top_logprobs) == 2 for part in own for entry in part.logprobs.content)
    assert (last.choices, last.usage) == ([], whole.usage)


def test_every_way_of_sending_a_clip(server):
    url = f"data:audio/wav;base64,{encoded(wav_bytes(tone(1)))}"
    parts = [
        audio(tone(1)),
        {"type": "audio_url", "audio_url": {"url": url}, "uuid": "a"},
        {"audio_url": url},
    ]
    assert len({chat(server, part).choices[0].message.content for part in parts}) == 1
    rows = saved_tensor(torch.randn(1, 7, 128).half())
    assert (
        chat(server, {"type": "audio_embeds", "audio_embeds": rows}).usage.prompt_tokens_details.audio_tokens
        == 7
    )
    assert (
        chat(server, {"type": "prompt_embeds", "data": rows}).usage.prompt_tokens
        == chat(server, "").usage.prompt_tokens + 7
    )


def test_completions_from_text_tokens_and_embeddings(server, saved):
    tokens = server.http.post("/tokenize", json={"prompt": "Hi there", "return_token_strs": True}).json()
    assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["token_strs"]), 4096)
    assert server.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": "Hi there"}
    rows = saved("qwen2-audio")[1].get_input_embeddings()(torch.tensor(tokens["tokens"])).bfloat16()
    extra = {"prompt_embeds": saved_tensor(rows), "ignore_eos": True}
    reply = server.client.completions.create(
        prompt=["Hi there"], **GREEDY, logprobs=1, frequency_penalty=1, extra_body=extra
    )
    first, second = Completion.model_validate(reply.to_dict()).choices
    assert (first.text, first.logprobs.tokens, second.index) == (second.text, second.logprobs.tokens, 1)
    stream = server.client.completions.create(
        prompt=tokens["tokens"], **GREEDY, frequency_penalty=1, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == first.text
    assert (
        server.http.post("/v1/completions", json={"prompt": "a", "ignore_eos": True}).json()["usage"][
            "completion_tokens"
        ]
        == 16
    )


def test_tokenize_counts_a_conversations_audio(server):
    counted = server.http.post("/tokenize", json={"messages": user(audio(tone(2)), "Hi")}).json()
    assert (
        counted["count"] == len(counted["tokens"]) == chat(server, audio(tone(2)), "Hi").usage.prompt_tokens
    )


def test_damage_in_a_clip_is_declared(server):
    cut = {
        "type": "input_audio",
        "input_audio": {"data": encoded(wav_bytes(tone(3))[:40000]), "format": "wav"},
    }
    assert "cut short" in chat(server, cut).warnings[0]


class Explosive:
    def __reduce__(self):
        return (print, ("ran",))


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ([audio(tone(1))] * 2, "2 clips, and --limit-mm-per-prompt allows 1"),
        (
            [audio(np.zeros(16000 * 170))],
            "4250 of them audio, and leaves no room for a reply within the model's length of 4096",
        ),
        ([audio([])], "audio is empty"),
        ([{"type": "input_audio", "input_audio": {"data": "***"}}], "not valid base64"),
        ([{"type": "input_audio", "input_audio": "a"}], "input_audio must be an object"),
        (
            [{"type": "audio_url", "audio_url": {"url": "file:a.wav"}}],
            "only under --allowed-local-media-path",
        ),
        ([{"type": "image_url", "image_url": {}}], "a content part must be"),
        ([{"type": "prompt_embeds", "data": encoded(pickle.dumps(Explosive()))}], "not a tensor"),
        ([{"type": "prompt_embeds", "data": saved_tensor(torch.ones(2, 128).long())}], "must be floats"),
        (
            [{"type": "prompt_embeds", "data": saved_tensor(torch.ones(128))}],
            r"must be \(tokens, hidden size\)",
        ),
        (
            [{"type": "prompt_embeds", "data": saved_tensor(torch.ones(1).expand(10**9, 128))}],
            "exceed the model's length",
        ),
        (
            [{"type": "prompt_embeds", "data": saved_tensor(torch.ones(2, 128) * torch.inf)}],
            "NaN or infinity",
        ),
    ],
)
def test_a_bad_part_is_refused_with_the_cause(server, parts, complaint):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, *parts, stream=True)
    assert refusal.value.param == "messages"
    assert re.search(complaint, refusal.value.body["message"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("messages", []),
        ("messages", [{"role": "tool", "content": "a"}]),
        ("messages", [{"role": "user", "content": "\ud800"}]),
        ("temperature", float("nan")),
        ("n", 0),
        ("stop", [""]),
        ("logit_bias", {"9999": 1}),
        ("top_logprobs", 3),
        ("stream_options", {"include_usage": True}),
        ("tools", [{"type": "function"}]),
        ("response_format", {"type": "json_object"}),
        ("colour", "red"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, name, value):
    reply = server.http.post("/v1/chat/completions", content=json.dumps({"messages": user("a"), name: value}))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize("body", ["", "[]", "{", "[" * 100000], ids=len)
def test_a_body_that_is_no_json_object(server, body):
    assert server.http.post("/v1/completions", content=body).status_code == 400


def test_offsets_leave_out_the_special_tokens_that_the_text_does(server):
    [special] = server.http.post("/tokenize", json={"prompt": "<|im_start|>"}).json()["tokens"]
    body = {"prompt": "a", "max_tokens": 3, "logprobs": 2, "allowed_token_ids": [special]}
    [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("", [0, 0, 0])
    assert choice["logprobs"]["top_logprobs"] == [{"<|im_start|>": 0}] * 3

"""In float32, each language model gives its upstream class's tokens and log probabilities."""

from dataclasses import replace

import pytest
import torch
import transformers

from stapes import LLM, EmbedsPrompt, SamplingParams
from stapes.models.files import ModelFiles
from tests.models.upstream import assert_same, clip, fun_asr_embeddings, greedy, qwen_inputs

COUNT = 8
GREEDY = SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True, logprobs=20)
CLIPS = [clip(seconds) for seconds in (0.3, 30, 1.71, 9.055, 0.99)]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", ["llama", "llama3", "qwen2", "qwen3"])
def test_decoders(saved, name):
    folder, model = saved(name)
    prompts = [
        torch.randint(600, [length], generator=torch.Generator().manual_seed(0)) for length in (1, 70, 700)
    ]
    with LLM(folder, dtype="float32") as llm:
        results = llm.generate([prompt.tolist() for prompt in prompts], GREEDY)
    for prompt, result in zip(prompts, results, strict=True):
        assert_same(
            result.outputs[0],
            greedy(model, COUNT, input_ids=prompt[None], attention_mask=torch.ones(1, len(prompt))),
        )


@pytest.mark.parametrize("max_num_seqs", [1, 8])
@pytest.mark.parametrize(
    ("name", "marker"),
    [("qwen2-audio", "<|AUDIO|>"), ("qwen3-asr", "<|audio_pad|>"), ("qwen3-asr-hf", "<|audio_pad|>")],
)
def test_qwen_audio_models_alone_and_in_mixed_batches(saved, name, marker, max_num_seqs):
    folder, model = saved(name)
    prompts = [
        {"prompt": f"<|im_start|>user\n{marker}What?", "multi_modal_data": {"audio": (c, 16000)}}
        for c in CLIPS
    ]
    with LLM(folder, dtype="float32", max_num_seqs=max_num_seqs) as llm:
        results = llm.generate(prompts, GREEDY)
    for samples, result in zip(CLIPS, results, strict=True):
        assert_same(
            result.outputs[0], greedy(model, COUNT, **qwen_inputs(model, result.prompt_token_ids, samples))
        )
    assert len({tuple(result.outputs[0].token_ids) for result in results}) > 2


@pytest.mark.parametrize("max_num_seqs", [1, 8])
def test_fun_asr_alone_and_in_mixed_batches(saved, max_num_seqs):
    folder, model = saved("fun-asr")
    opening = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
        + model.get_prompt([])
    )
    text = f"{opening}<|AUDIO|><|im_end|>\n<|im_start|>assistant\n"
    with LLM(folder, dtype="float32", max_num_seqs=max_num_seqs) as llm:
        results = llm.generate([{"prompt": text, "multi_modal_data": {"audio": c}} for c in CLIPS], GREEDY)
    for samples, result in zip(CLIPS, results, strict=True):
        embeddings = fun_asr_embeddings(model, folder, samples)
        assert result.num_prompt_tokens == embeddings.shape[1]
        assert_same(result.outputs[0], greedy(model.llm, COUNT, inputs_embeds=embeddings))


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({}, {}),
        (
            {"hotwords": "开放时间, Stapes", "language": "zh", "itn": False},
            {"hotwords": ["开放时间", "Stapes"], "language": "中文", "itn": False},
        ),
    ],
)
def test_fun_asrs_transcription_prompt_and_repetition_penalty(saved, options, theirs):
    folder, model = saved("fun-asr")
    embeddings = fun_asr_embeddings(model, folder, CLIPS[2], **theirs)
    found = []
    with LLM(folder, dtype="float32") as llm:
        for penalty in (1.0, 1.3):
            plain = {"fallback": False, "vad_filter": False, "max_completion_tokens": 30}
            found.append(llm.transcribe(CLIPS[2], repetition_penalty=penalty, **plain, **options).tokens)
            wanted, _ = greedy(model.llm, 30, inputs_embeds=embeddings, repetition_penalty=penalty)
            stops = llm.get_tokenizer().encode("<|endoftext|><|im_end|>")
            assert found[-1] == wanted[: next((i + 1 for i, t in enumerate(wanted) if t in stops), 30)]
    assert found[0] != found[1]


def test_qwen3_asr_is_prompted_as_published_and_goes_on_from_the_language_that_it_finds(saved):
    folder, model = saved("qwen3-asr")
    with LLM(folder, dtype="float32") as llm:
        options = {"hotwords": "Stapes", "fallback": False, "max_completion_tokens": COUNT}
        found = llm.transcribe(CLIPS[2], languages="en,yue,de", **options)
        tokenizer = llm.get_tokenizer()
        # Without hotwords, the language is chosen in the same pass as the text.
        del options["hotwords"]
        in_one_pass = llm.transcribe(CLIPS[2], languages="en,yue,de", **options)
        assert in_one_pass.tokens == llm.transcribe(CLIPS[2], language=in_one_pass.language, **options).tokens
    name = {"en": "English", "yue": "Cantonese", "de": "German"}[found.language]
    ids = tokenizer.encode(
        f"<|im_start|>system\nStapes<|im_end|>\n<|im_start|>user\n"
        f"<|audio_start|>{'<|audio_pad|>' * 22}<|audio_end|>"
        f"<|im_end|>\n<|im_start|>assistant\nlanguage {name}<asr_text>"
    )
    assert found.tokens == greedy(model, COUNT, **qwen_inputs(model, ids, CLIPS[2]))[0]


@pytest.fixture(scope="module")
def smol():
    with LLM(SMOL, dtype="float32", enable_prompt_embeds=True) as llm:
        folder = ModelFiles(SMOL).require("config.json").parent
        yield llm, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), folder


def test_chat_on_real_weights(smol):
    llm, model, folder = smol
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [result] = llm.chat(messages, GREEDY)
    inputs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert_same(result.outputs[0], greedy(model, COUNT, **inputs))
    assert "Paris" in result.outputs[0].text


@pytest.mark.parametrize("as_embeddings", [True, False])
def test_the_repetition_penalty_on_real_weights(smol, as_embeddings):
    llm, model, _ = smol
    ids = llm.get_tokenizer().encode("The cat sat on the mat. The cat sat on the")
    rows = model.get_input_embeddings()(torch.tensor([ids])).detach()
    prompt = EmbedsPrompt(prompt_embeds=rows[0]) if as_embeddings else ids
    inputs = {"inputs_embeds": rows} if as_embeddings else {"input_ids": torch.tensor([ids])}
    penalties = (1.0, 1.3)
    results = llm.generate(
        [prompt] * 2, [replace(GREEDY, max_tokens=16, repetition_penalty=p) for p in penalties]
    )
    found = [result.outputs[0].token_ids for result in results]
    assert found == [greedy(model, 16, **inputs, repetition_penalty=penalty)[0] for penalty in penalties]
    assert found[0] != found[1]


@pytest.mark.parametrize("tokenize", [True, False])
def test_the_tokenizer_writes_conversations_as_transformers_does(smol, tokenize):
    llm, _, folder = smol
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for options in ({}, {"add_generation_prompt": True}, {"continue_final_message": True}):
        wanted = theirs.apply_chat_template(messages, tokenize=tokenize, return_dict=False, **options)
        assert llm.get_tokenizer().apply_chat_template(messages, tokenize=tokenize, **options) == wanted


def test_the_tokenizer_marks_the_place_of_a_clip(saved):
    with LLM(saved("qwen2-audio")[0], dtype="float32") as llm:
        content = [{"type": "audio", "audio_url": "a.wav"}, {"type": "text", "text": "What?"}]
        text = llm.get_tokenizer().apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    assert text.endswith("user\nAudio 1: <|audio_bos|><|AUDIO|><|audio_eos|>\nWhat?<|im_end|>\n")

"""How each family is asked for a transcript and how its answer is read, on an engine with a script."""

import asyncio
from types import SimpleNamespace

import pytest

from stapes import render
from stapes.engine.messages import EngineInfo, EngineOutput
from stapes.models.files import ModelFiles
from stapes.models.prompt import Audio, Choice, Tokens
from stapes.models.registry import open_family
from stapes.speech.live.events import Update
from stapes.speech.live.options import make_live_options
from stapes.speech.live.session import LiveSession
from stapes.speech.options import make_options
from tests.models.folders import renamed
from tests.random_whisper import ID
from tests.speech import scripted
from tests.speech.scripted import clock, counted, transcriber_of

ENGLISH = "The original content of this audio is: '{}'"


class Speaker:
    """`script(request)` gives a text, or its tokens. Of a choice, it takes the first candidate."""

    def __init__(self, family, script, no_speech=0.0):
        self.info = EngineInfo("cpu", None, "", "", False, 2, 4096, 64)
        self._prompts, self._script, self._no_speech = family.prompts(), script, no_speech
        self.requests, self.has_priorities = [], True

    async def generate(self, request):
        self.requests.append(request)
        said = self._script(request)
        tokens = self._prompts.encode_answer(said) if isinstance(said, str) else said
        tokens = [*tokens, self._prompts.stop_tokens[0]][: request.max_tokens]
        assert tuple(tokens[: len(request.forced)]) == request.forced
        choices = [part.candidates[0] for part in request.prompt if isinstance(part, Choice)]
        yield EngineOutput(
            0, choices=choices, choice_logprobs=[0.0] * len(choices), probe_prob=self._no_speech
        )
        for count in range(len(request.forced) + 1, len(tokens) + 1):
            await asyncio.sleep(0)
            finish = "stop" if tokens[-1] in self._prompts.stop_tokens else "length"
            yield EngineOutput(
                0, [tokens[count - 1]], [-0.1], finish_reason=finish if count == len(tokens) else None
            )


def transcribe(family, said, recording=None, *, streamed=False, no_speech=0.0, **options):
    engine = Speaker(family, said if callable(said) else lambda _: said, no_speech)
    deltas, transcript = scripted.transcribe(
        transcriber_of(engine, family), recording or clock(5), make_options(**options), streamed=streamed
    )
    return SimpleNamespace(transcript=transcript, deltas=deltas, requests=engine.requests, **vars(transcript))


def prompt_text(family, request):
    return "".join(
        family.tokenizer.decode(part.ids) if isinstance(part, Tokens) else "<|AUDIO|>"
        for part in request.prompt
    )


@pytest.fixture(scope="module")
def instruct(saved):
    return open_family(ModelFiles(str(saved("qwen2-audio")[0])))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (ENGLISH.format("I'm fine, and it's the boys' turn."), "I'm fine, and it's the boys' turn."),
        ("The original content of this audio is:'yet we go on'.", "yet we go on"),
        ('The transcription of the speech is: "Is it?"\n', "Is it?"),
        ("The English speech transcribed word for word is: \u201cGood day.\u201d", "Good day."),
        ("The speech transcribed verbatim is: Good day.", "Good day."),
        ("The audio translates to: 'Good day.'", "Good day."),
        ("The original content of this audio is: Good day, 'Bob'", "Good day, 'Bob'"),
        ("The original content of this audio is: 'Never closed.", "Never closed."),
        ("这段音频的原始内容是:'大家好。'", "大家好。"),
        ("这段语音的原始文本内容是\uff1a\u201c大家好\u201d。", "大家好"),
        (ENGLISH.format(""), ""),
        (ENGLISH.format("He said 'no'"), "He said 'no'"),
    ],
)
def test_qwen2_audios_wrapper_is_in_no_text_word_or_subtitle(instruct, answer, text, streamed):
    result = transcribe(instruct, answer, streamed=streamed)
    assert result.text == instruct.tokenizer.decode(result.tokens, skip_special_tokens=True).strip() == text
    bare = transcribe(instruct, text).transcript
    assert (result.transcript.words, render(result.transcript, "srt")) == (bare.words, render(bare, "srt"))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "speech",
    [
        "The original content of this audio is lost, I'm afraid.",
        "The original content of this audio is",
        "The transcription of the speech is a 'mess'",
        "The speech is: 'I have a dream'",
        "The audio is: too quiet.",
        "She said: 'The original content of this audio is: 'gone''",
        "'Tis the boys'",
        "The",
        "这段音频的原始内容是谁录的。",
    ],
)
def test_speech_that_resembles_the_wrapper_stays_whole(instruct, speech, streamed):
    assert transcribe(instruct, speech, streamed=streamed).text == speech


def test_a_speaker_may_say_the_wrapper_itself(instruct):
    said = ENGLISH.format("a joke")
    assert transcribe(instruct, ENGLISH.format(said)).text == said


def test_a_token_may_hold_both_a_quotation_mark_and_text(instruct, monkeypatch):
    pieces = [b"The audio says:", b" 'We", b" go", b" on", b" now", b".'"]
    monkeypatch.setattr(
        type(instruct.prompts()), "token_bytes", lambda _, token: dict(enumerate(pieces, 20)).get(token, b"")
    )
    assert transcribe(instruct, [*range(20, 26)], streamed=True).text == "We go on now."


def test_a_wrapped_answer_streams_and_is_no_part_of_the_next_windows_prompt(instruct):
    said = counted((0, 5))
    options = {"streamed": True, "condition_on_previous_text": True}
    result = transcribe(instruct, ENGLISH.format(said), clock(45), **options)
    assert result.text == f"{said} {said}"
    assert f"The text before it is: {said}\n" in prompt_text(instruct, result.requests[-1])


def test_the_wrapper_counts_towards_the_callers_limit(instruct):
    limit = len(instruct.tokenizer.encode(ENGLISH.format("one two")[:-1]))
    result = transcribe(instruct, ENGLISH.format("one two three"), max_completion_tokens=limit)
    assert (result.text, result.finish_reason) == ("one two", "length")
    assert f"max_completion_tokens ({limit})" in result.warnings[0]


def test_the_wrapper_is_in_no_live_update(instruct, monkeypatch):
    def script(request):
        [audio] = [part for part in request.prompt if isinstance(part, Audio)]
        return ENGLISH.format(counted((0, len(audio.samples) // 8000 / 2)))

    async def listen(recording):
        session = await LiveSession.open(transcriber_of(engine, instruct), make_live_options())
        events = []
        for start in range(0, recording.num_samples, 1600):
            session.feed(recording.read(start, start + 1600))
            events += [event async for event in session.catch_up()]
        return events + [event async for event in session.flush()], await session.take_transcript()

    monkeypatch.setattr("stapes.audio.growing.speech_at_level", lambda frames, *_: [255] * len(frames))
    engine = Speaker(instruct, script)
    events, transcript = asyncio.run(listen(clock(8)))
    shown = ""
    for update in (event for event in events if isinstance(event, Update)):
        shown += update.text
        assert counted((0, 8)).startswith(shown + update.tail)
    assert shown == transcript.text == counted((0, 8))
    assert any(request.forced for request in engine.requests)


def test_other_families_keep_those_words(saved):
    said = ENGLISH.format("hello")
    assert transcribe(open_family(ModelFiles(str(saved("qwen3-asr")[0]))), said).text == said


NO_TEMPLATE = {"tokenizer_config.json": {"chat_template": None}}


@pytest.mark.parametrize(
    ("name", "changes", "chats"),
    [
        ("Qwen2-Audio-7B", {}, False),
        ("models--Qwen--Qwen2-Audio-7B/snapshots/0a09", {}, False),
        ("Qwen2-Audio-7B-Instruct", NO_TEMPLATE, True),
        ("model", {}, True),
        ("model", NO_TEMPLATE, False),
        ("model", NO_TEMPLATE | {"generation_config.json": {"chat_format": "chatml"}}, True),
        ("model", {"generation_config.json": {"eos_token_id": 0}}, False),
    ],
)
def test_only_qwen2_audios_instruct_model_gets_a_chat_prompt(saved, tmp_path, name, changes, chats):
    family = renamed(saved("qwen2-audio")[0], tmp_path / name, changes)
    [request] = transcribe(family, "Hello.").requests
    assert prompt_text(family, request).startswith("<|im_start|>") == chats


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({"language": "en"}, "", "recognize the speech: <|en|>"),
        ({}, "", "recognize the speech:"),
        ({"language": "de", "task": "translate"}, "", "translate the speech into English: <|de|>"),
        ({"hotwords": "Stapes", "prompt": "So far."}, "Stapes\nSo far.\n", "recognize the speech:"),
    ],
)
def test_qwen2_audios_base_model_gets_its_evaluation_prompt(saved, tmp_path, options, before, after):
    family = renamed(saved("qwen2-audio")[0], tmp_path / "Qwen2-Audio-7B")
    result = transcribe(family, "Hello." if "language" in options else " <|en|>Hello.", **options)
    wanted = f"{before}<|audio_bos|><|AUDIO|><|audio_eos|>Detect the language and {after}"
    assert (prompt_text(family, result.requests[0]), result.text) == (wanted, "Hello.")


@pytest.mark.parametrize("options", [{}, {"language": "en"}])
@pytest.mark.parametrize("after_none", ["Yes, please.", ""])
def test_text_after_qwen3_asrs_language_none_is_kept_and_none_is_invented(saved, options, after_none):
    family = open_family(ModelFiles(str(saved("qwen3-asr")[0])))

    def script(request):
        last = request.prompt[-1]
        says_none = isinstance(last, Choice) and family.tokenizer.decode(last.candidates[:1]) == " None"
        return after_none if says_none else "Yes, please."

    result = transcribe(family, script, clock(1, probability=0.7), no_speech=0.95, **options)
    assert (result.text, result.language) == (after_none, options.get("language"))


GERMAN = [[1, ID["de"]], [2, ID["transcribe"]], [3, ID["notimestamps"]]]


@pytest.mark.parametrize(
    ("file", "fields", "options", "language"),
    [
        ("generation_config.json", {"language": "german", "task": "transcribe"}, {}, "de"),
        ("generation_config.json", {"language": "<|de|>"}, {}, "de"),
        ("generation_config.json", {"forced_decoder_ids": GERMAN}, {}, "de"),
        ("generation_config.json", {"language": "zh", "forced_decoder_ids": GERMAN}, {}, "zh"),
        ("generation_config.json", {"language": "de"}, {"language": "zh"}, "zh"),
        ("generation_config.json", {"language": "de"}, {"languages": "zh,en"}, None),
        ("generation_config.json", {"task": "transcribe", "forced_decoder_ids": GERMAN}, {}, None),
        ("generation_config.json", {"forced_decoder_ids": [[1, None], [2, ID["transcribe"]]]}, {}, None),
        ("config.json", {"forced_decoder_ids": GERMAN}, {}, None),
    ],
)
def test_a_whisper_fine_tunes_language_is_the_default(saved, tmp_path, file, fields, options, language):
    family = renamed(saved("whisper")[0], tmp_path / "model", {file: fields})
    result = transcribe(family, "Hallo.", **options)
    spoken = result.requests[-1].prompt[-2]
    if language is None:
        assert isinstance(spoken, Choice)
    else:
        assert (spoken, result.language) == (Tokens((ID[language],)), language)


def test_a_whisper_tuned_to_translate_says_so_when_asked_to_transcribe(saved, tmp_path):
    changes = {"generation_config.json": {"language": "de", "task": "translate"}}
    prompts = renamed(saved("whisper")[0], tmp_path / "model", changes).prompts()
    assert "tuned to translate" in prompts.check("transcribe", [])[0]
    assert prompts.check("translate", []) == []

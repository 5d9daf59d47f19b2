"""The contract of `Recognizer`, checked for each family on the real engine."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from stapes import InvalidRequestError
from stapes.audio.chunking import AudioChunk
from stapes.speech.language_changes import likeliest
from stapes.speech.options import make_options
from stapes.speech.recognizers.base import Group, Language, RecognizeRequest
from stapes.speech.terms.lists import Hotword
from tests.audio.media import marked
from tests.speech.checks import final_answer
from tests.speech.transducer import speak
from tests.spoken import DOOR, TRAIN, samples_of

pytestmark = pytest.mark.xdist_group("recognizers")

RANDOM_MODELS = ["qwen2-audio", "qwen3-asr", "fun-asr", "fun-asr-ctc", "parakeet-tdt", "parakeet-ctc"]
UNTIMED_MODELS = ["qwen2-audio", "qwen3-asr", "fun-asr"]


class Model:
    """A loaded model's recognizer, and a request for audio in which it hears several tokens."""

    def __init__(self, name, llm, samples):
        self.name, self.llm, self.samples = name, llm, samples
        self.run = llm._wait_for
        self.recognizer = llm._transcriber.recognizer
        options = make_options()
        self.request = RecognizeRequest(
            chunk=AudioChunk.whole(marked(samples)),
            options=options,
            context=self.recognizer.prompt_builder(options).build(),
            language=Language("en"),
            max_tokens=16,  # A random model would never stop.
        )
        self.plain = self.recognize(self.request)

    def recognize(self, request, on_partial=None):
        return self.run(self.recognizer.recognize(request, on_partial))


@pytest.fixture(scope="module", params=["whisper", *RANDOM_MODELS, "transducer"])
def model(request, shared_llm, transducer):
    name = request.param
    if name == "transducer":
        return Model(name, shared_llm(transducer), speak("hotel echo lima india papa oscar")[0])
    if name == "whisper":
        return Model(name, shared_llm("openai/whisper-tiny"), samples_of(DOOR))
    if name.startswith("parakeet"):
        return Model(name, shared_llm(name), samples_of(TRAIN))
    # A CTC head gives no times to more text than the clip has room for, and random tokens are long.
    return Model(name, shared_llm(name, max_model_len=1200), samples_of(TRAIN))


def test_a_hypothesis_is_finished_and_in_the_given_language(model):
    plain = model.plain
    assert len(plain.tokens) > 4
    assert plain.finish_reason in ("stop", "length")
    assert plain.language == Language("en")
    assert all(token.logprob <= 0 for token in plain.tokens)
    assert not any(token.bytes for token in plain.tokens if token.special)


def test_all_tokens_have_spans_in_order_or_none_has(model):
    spans = [token.span for token in model.plain.tokens]
    if model.name in UNTIMED_MODELS:
        assert set(spans) == {None}
    else:
        positions = [0, *(position for span in spans for position in span), len(model.samples)]
        assert all(before <= after for before, after in pairwise(positions))


def test_the_result_begins_with_the_prefix_and_goes_on_as_it_would_have(model):
    found = model.recognize(model.request.continuing(model.plain.part(0, 3)))
    assert (found.tokens, found.finish_reason) == (model.plain.tokens, model.plain.finish_reason)


def test_a_prefix_stands_even_if_the_model_would_not_have_written_it(model):
    first, second = model.plain.tokens[0], model.plain.tokens[-2]
    prefix = (second._replace(span=first.span),)
    assert second.id != first.id
    assert model.recognize(replace(model.request, prefix=prefix)).token_ids[0] == second.id


def test_a_draft_changes_nothing_whether_it_is_right_or_wrong(model):
    tokens = model.plain.tokens
    for draft in (tokens[:4], tokens[:2] + tokens[:2]):
        assert model.recognize(replace(model.request, draft=draft)).tokens == tokens


def test_each_partial_result_is_a_beginning_of_the_final_one(model):
    partials = []
    final = model.recognize(model.request, partials.append)
    assert final.tokens == model.plain.tokens
    assert bool(partials) == (not model.name.startswith(("transducer", "parakeet")))
    for partial in partials:
        assert (partial.token_ids, partial.finish_reason) == (final.token_ids[: len(partial.tokens)], None)


def test_the_token_limit_is_kept_and_reported(model):
    found = model.recognize(replace(model.request, max_tokens=3))
    assert (found.token_ids, found.finish_reason) == (model.plain.token_ids[:3], "length")


def test_a_full_window_with_the_longest_context_leaves_room_for_text(model):
    recognizer, options = model.recognizer, model.request.options
    if recognizer.capabilities.prompts:
        options = replace(options, prompt="word " * 5000, hotwords=(Hotword("Stapes"),))
    chunk = AudioChunk.whole(marked(np.resize(model.samples, recognizer.capabilities.max_window_samples)))
    context = recognizer.prompt_builder(options).build()
    found = model.recognize(replace(model.request, chunk=chunk, context=context, max_tokens=2))
    assert found.tokens
    assert found.had_context == recognizer.capabilities.prompts


def test_a_language_is_chosen_among_the_candidates_or_they_are_refused(model):
    options = make_options(languages=["de", "en"])
    if model.recognizer.capabilities.language_detection:
        scores = model.run(model.recognizer.detect_language(model.request.chunk, options.languages, Group()))
        detected = likeliest(scores)
        assert set(scores) <= set(options.languages)
        assert 0.5 <= detected.probability <= 1
        unknown = replace(model.request, options=options, language=Language(None))
        assert model.recognize(unknown).language.code == detected.code
    else:
        with pytest.raises(InvalidRequestError):
            model.recognizer.validate(options)


def test_an_unknown_language_is_refused_by_name(model):
    with pytest.raises(InvalidRequestError) as refusal:
        model.recognizer.validate(make_options(language="Klingon"))
    assert refusal.value.param == "language"


def test_a_cancelled_request_leaves_its_neighbour_unchanged(model):
    async def main():
        cancelled, neighbour = (
            asyncio.create_task(model.recognizer.recognize(model.request)) for _ in range(2)
        )
        await asyncio.sleep(0)
        cancelled.cancel()
        return await neighbour, cancelled.cancelled()

    neighbour, was_cancelled = model.run(main())
    assert (neighbour.tokens, was_cancelled) == (model.plain.tokens, True)


def test_it_serves_a_live_session(model):
    options = {"fallback": False}
    if model.recognizer.capabilities.prompts:
        options |= {"hotwords": "Stapes", "repetition_penalty": 1.3}
    last = final_answer(list(model.llm.streaming_generate(model.samples, chunk_ms=1000, **options)))
    assert last["text"]
    assert bool(last["warnings"]) == (model.name in RANDOM_MODELS)

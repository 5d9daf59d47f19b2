"""The recognizer of models that write the next token after a prompt: Whisper and the audio LLMs."""

import math
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from stapes.audio.chunking import STEP_SAMPLES, AudioChunk
from stapes.audio.recording import SAMPLE_RATE
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import EngineOutput, GenerateRequest
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import DecoderSpec, PromptContext, SpeechPrompts, positions_taken
from stapes.models.prompt import Audio, Pauses, SpanProbe
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.answer import Answer
from stapes.speech.recognizers.base import (
    Capabilities,
    Group,
    Hypothesis,
    Language,
    LanguageScores,
    OnPartial,
    RecognizeRequest,
    moved_into,
)
from stapes.speech.recognizers.boosts import DECODER_BONUS, Booster
from stapes.speech.recognizers.level import levelled_samples
from stapes.speech.recognizers.prompt_builder import DecoderPromptBuilder
from stapes.speech.recognizers.token_times import fit_to_sound


@dataclass(frozen=True)
class RepetitionPolicy:
    """When the engine stops a loop. People rarely repeat one thing for so long, and never so fast."""

    min_tokens: int = 32
    tokens_per_second: int = 8  # of the chunk


@dataclass(frozen=True)
class LeadInPolicy:
    """Silence that is put before a very short chunk. Whisper mishears a word that begins with its window."""

    max_chunk_samples: int = SAMPLE_RATE * 3 // 2
    samples: int = SAMPLE_RATE


@dataclass(frozen=True)
class PausePolicy:
    """Which audio counts as a pause, whose rows the encoder may fold. Lengths are in steps of 10 ms."""

    max_speech_probability: float = 0.2
    guard_steps: int = 6  # on each side of speech, whose faint ends the detector cuts off
    steps_after_end: int = 100  # more than the encoder keeps


LEAD_IN = LeadInPolicy()
PAUSES = PausePolicy()
REPETITION = RepetitionPolicy()


class DecoderRecognizer:
    """Turns a `RecognizeRequest` into a `GenerateRequest`, and the engine's outputs into a `Hypothesis`."""

    def __init__(self, engine: AsyncEngine, spec: DecoderSpec, prompts: SpeechPrompts) -> None:
        self._engine = engine
        self._spec = spec
        self._prompts = prompts
        self._booster = Booster(prompts.encode_exactly, prompts.token_bytes, spec.vocab_size, DECODER_BONUS)
        self.capabilities = Capabilities(
            max_window_samples=spec.window_samples,
            prompts=True,
            hotwords=True,
            sampling=True,
            beams=True,
            translation=_translates(prompts),
            itn=prompts.normalises_on_request,
            language_detection=prompts.detects_language,
            priorities=engine.has_priorities,
            default_language=prompts.default_language,
            skips_sentences=spec.cross_attention,
            writes_after_no_speech=prompts.writes_after_no_speech,
        )

    @property
    def max_concurrency(self) -> int:
        return self._engine.info.max_concurrency

    @property
    def full_batch_size(self) -> int:
        return self._engine.info.target_concurrency

    def validate(self, options: TranscriptionOptions) -> list[str]:
        if options.priority:
            self._engine.check_priority(options.priority)
        return self._prompts.check(options.task, options.languages)

    def prompt_builder(self, options: TranscriptionOptions) -> DecoderPromptBuilder:
        return DecoderPromptBuilder(options, self._prompts, self._text_positions(options), self._booster)

    def _text_positions(self, options: TranscriptionOptions) -> int:
        """Count the positions that a full window leaves for context and output."""
        max_length = self._engine.info.max_model_len
        if self._spec.cross_attention:
            return max_length
        # One token of each kind of context brings in the words that introduce it.
        token = tuple(self._prompts.encode("a"))
        context = PromptContext(("a",), token, options.itn)
        window = Audio(np.zeros(self._spec.window_samples, np.float32).tobytes())
        prompt = self._prompts.build(window, options.task, options.languages, context)
        return max_length - positions_taken(prompt, self._spec)

    def can_fold(self, chunk: AudioChunk) -> bool:
        rows, samples = self._spec.audio_rows, chunk.num_samples
        if not self._engine.info.fold:
            return False
        # Only a nearly full window depends on its pauses, which take a while to find.
        unfolded = rows(samples, False)
        return rows(samples, True) < unfolded or rows(samples, True, self._pauses(chunk)) < unfolded

    def _audio(self, chunk: AudioChunk, fold: bool, lead_in: int = 0, *, fold_pauses: bool = True) -> Audio:
        samples = levelled_samples(chunk)
        pauses = self._pauses(chunk, lead_in) if fold and fold_pauses else None
        return Audio(bytes(lead_in * samples.itemsize) + samples.tobytes(), fold, pauses)

    def _pauses(self, chunk: AudioChunk, lead_in: int = 0) -> Pauses | None:
        if not self._engine.info.constant_layers:
            return None
        return tuple((start + lead_in, stop + lead_in) for start, stop in find_pauses(chunk))

    async def detect_language(
        self, chunk: AudioChunk, candidates: tuple[str, ...], group: Group
    ) -> LanguageScores:
        prompt = self._prompts.build(
            self._audio(chunk, self._engine.info.fold), "transcribe", candidates, PromptContext()
        )
        probe = self._prompts.language_probe(candidates, ((0, chunk.num_samples),))
        request = GenerateRequest(
            (*prompt, probe) if probe else tuple(prompt),
            max_tokens=1,
            group=group.id,
            priority=group.priority,
        )
        async with aclosing(self._engine.generate(request)) as outputs:
            output = await anext(outputs)
        if probe and output.span_logprobs:
            return self._span_languages(probe, output)[0]
        code, probability = self._chosen_language(output)
        return {code: probability} if code else {}

    async def recognize(self, request: RecognizeRequest, on_partial: OnPartial | None = None) -> Hypothesis:
        lead_in = self._lead_in(request.chunk)
        audio = self._audio(request.chunk, request.fold, lead_in, fold_pauses=request.fold_pauses)
        engine_request = self._engine_request(request, audio, streaming=on_partial is not None)
        prompt_tokens = positions_taken(engine_request.prompt, self._spec)
        answer = Answer(self._prompts, request.prefix, request.preamble)
        language, no_speech_prob = request.language, 0.0
        span_languages: tuple[LanguageScores, ...] = ()

        def hypothesis(output: EngineOutput) -> Hypothesis:
            tokens = answer.tokens()
            if output.spans:
                tokens = [moved_into((lead_in, len(audio.samples)), token) for token in tokens]
                tokens = fit_to_sound(tokens, audio.samples[lead_in:], request.chunk.speech())
            return Hypothesis.for_request(
                request,
                tokens,
                language=language,
                span_languages=span_languages,
                finish_reason=output.finish_reason,
                no_speech_prob=no_speech_prob,
                prompt_tokens=prompt_tokens,
                preamble=answer.preamble,
            )

        async with aclosing(self._engine.generate(engine_request)) as outputs:
            async for output in outputs:
                if output.choices:
                    language = self._chosen_language(output)
                if output.span_logprobs:
                    [probe] = (part for part in engine_request.prompt if isinstance(part, SpanProbe))
                    span_languages = self._span_languages(probe, output)
                if output.probe_prob is not None:
                    no_speech_prob = output.probe_prob
                answer.add(output)
                if on_partial and answer.can_show and not output.finish_reason:
                    on_partial(hypothesis(output))
        return hypothesis(output)

    def _lead_in(self, chunk: AudioChunk) -> int:
        """It rearranges the padding, as folding does, so the exact model has none."""
        is_short = chunk.num_samples <= min(
            LEAD_IN.max_chunk_samples, self._spec.window_samples - LEAD_IN.samples
        )
        return LEAD_IN.samples if is_short and self._spec.cross_attention and self._engine.info.fold else 0

    def _engine_request(self, request: RecognizeRequest, audio: Audio, *, streaming: bool) -> GenerateRequest:
        options, prompts, chunk = request.options, self._prompts, request.chunk
        languages = (request.language.code,) if request.language.code else options.languages
        prompt = prompts.build(audio, options.task, languages, request.context)
        lead_in = len(audio.samples) - chunk.num_samples
        spans = tuple((start + lead_in, stop + lead_in) for start, stop in request.language_spans)
        if spans and (probe := prompts.language_probe(options.languages, spans)):
            prompt.append(probe)
        max_tokens = min(request.max_tokens or prompts.max_output_tokens, prompts.max_output_tokens)
        return GenerateRequest(
            tuple(prompt),
            max_tokens=max_tokens,
            sampling=replace(options.sampling, temperature=request.temperature),
            stop_tokens=prompts.stop_tokens,
            suppressed=prompts.suppressed,
            suppressed_first=prompts.suppressed_first,
            forced=(*request.preamble.token_ids, *(token.id for token in request.prefix)),
            draft=tuple(token.id for token in request.draft),
            boosts=request.context.boosts,
            beams=1 if request.temperature else options.beam_size,
            length_penalty=options.length_penalty,
            max_repeat_tokens=max(REPETITION.min_tokens, round(chunk.seconds * REPETITION.tokens_per_second)),
            timed=True,
            seed_key=request.seed_key,
            group=request.group.id,
            priority=request.group.priority,
            retry_key=request.retry_key,
            tokens_per_report=1 if streaming else max_tokens,
        )

    def _chosen_language(self, output: EngineOutput) -> Language:
        return Language(self._prompts.language_of(output.choices[0]), math.exp(output.choice_logprobs[0]))

    def _span_languages(self, probe: SpanProbe, output: EngineOutput) -> tuple[LanguageScores, ...]:
        codes = [self._prompts.language_of(token) for token in probe.candidates]
        return tuple(
            {code: math.exp(logprob) for code, logprob in zip(codes, logprobs, strict=True) if code}
            for logprobs in output.span_logprobs
        )


def _translates(prompts: SpeechPrompts) -> bool:
    try:
        prompts.check("translate", ())
    except InvalidRequestError:
        return False
    return True


def find_pauses(chunk: AudioChunk) -> Pauses:
    """Find the stretches whose rows may be folded. The silence after the chunk is the last."""
    if not chunk.is_speech.any():  # The detector may well have missed all of it.
        return ()
    is_sound = np.pad(chunk.speech() > PAUSES.max_speech_probability, (0, PAUSES.steps_after_end))
    is_near_sound = np.convolve(is_sound, np.ones(2 * PAUSES.guard_steps + 1, bool), "same")
    edges = np.flatnonzero(np.diff(~is_near_sound, prepend=False, append=False)) * STEP_SAMPLES
    return tuple((start, stop) for start, stop in edges.reshape(-1, 2).tolist())

"""`WhisperModel` and `BatchedInferencePipeline`. Programs import the results' types from here too."""

import os
from collections.abc import Generator, Sequence
from dataclasses import fields
from typing import Any

from rich.console import Console
from rich.progress import Progress

from stapes.audio.chunking import AudioChunk, SpeechFilter
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.errors import InvalidRequestError, StartupError
from stapes.faster_whisper import arguments as translate
from stapes.faster_whisper.results import Segment, TranscriptionInfo, TranscriptionOptions, Word, converted
from stapes.faster_whisper.utils import check_token, format_timestamp, get_logger, model_source
from stapes.faster_whisper.vad import VadOptions
from stapes.llm import LLM
from stapes.speech.options import make_options
from stapes.speech.transcription.audio_input import AudioInput, open_recording

__all__ = [
    "BatchedInferencePipeline",
    "Segment",
    "TranscriptionInfo",
    "TranscriptionOptions",
    "VadOptions",
    "WhisperModel",
    "Word",
]

log = get_logger()

Transcription = tuple[Generator[Segment], TranscriptionInfo]


class WhisperModel:
    def __init__(
        self,
        model_size_or_path: str | os.PathLike[str],
        device: str = "auto",
        device_index: int | Sequence[int] = 0,
        compute_type: str = "default",
        cpu_threads: int = 0,
        num_workers: int = 1,
        download_root: str | None = None,
        local_files_only: bool = False,
        files: None = None,
        revision: str | None = None,
        use_auth_token: str | bool | None = None,
    ) -> None:
        if device_index not in (0, [0]):
            raise StartupError("device_index must be 0; choose the GPU with CUDA_VISIBLE_DEVICES")
        if files is not None:
            raise StartupError("files is not supported; give the model's folder")
        check_token(use_auth_token)
        name = os.fspath(model_size_or_path)
        self.llm = LLM(
            model_source(name, download_root, revision, local=local_files_only),
            device=device,
            dtype=translate.dtype_of(compute_type),
            threads=cpu_threads or None,
            download_dir=download_root,
            revision=None if local_files_only else revision,
        )

    @property
    def supported_languages(self) -> list[str]:
        return list(self.llm.languages)

    def transcribe(self, audio: AudioInput, *args: Any, **kwargs: Any) -> Transcription:
        """Decode the audio and find its language now. Its segments are transcribed once they are read."""
        return _transcribe(self.llm, audio, translate.bind(translate.DEFAULTS, args, kwargs))

    def detect_language(
        self,
        audio: AudioInput | None = None,
        features: None = None,
        vad_filter: bool = False,
        vad_parameters: Any = None,
        language_detection_segments: int = 1,
        language_detection_threshold: float = 0.5,
    ) -> tuple[str, float, list[tuple[str, float]]]:
        """Listen to samples from all over the audio, or with `vad_filter` from all over its speech."""
        if features is not None or audio is None:
            raise InvalidRequestError("features is not supported; give the audio", "features")
        speech_filter = make_options(**translate.vad_options_of(vad_filter, vad_parameters)).speech_filter
        scores = list(self.llm.detect_language(audio, speech_filter=speech_filter).items())
        return *(scores[0] if scores else ("en", 0.0)), scores


class BatchedInferencePipeline:
    def __init__(self, model: WhisperModel) -> None:
        self.model = model

    def transcribe(self, audio: AudioInput, *args: Any, **kwargs: Any) -> Transcription:
        """As in faster-whisper, the windows are decoded side by side, so none gets the text before it."""
        arguments = translate.bind(translate.BATCHED_DEFAULTS, args, kwargs)
        return _transcribe(self.model.llm, audio, arguments | {"condition_on_previous_text": False})


def _transcribe(llm: LLM, audio: AudioInput, arguments: dict[str, Any]) -> Transcription:
    options = translate.options_of(arguments) | {"language": arguments["language"]}
    llm.transcribe_segments(b"", **options)  # A wrong option should not have to wait for the audio.
    checked, clips = make_options(**options), translate.clips_of(arguments["clip_timestamps"])
    recording = open_recording(audio, checked)
    log.info("The recording lasts %s", format_timestamp(recording.duration))
    language, probability, scores = next(iter(checked.languages), None), 1.0, None
    if language is None:
        # The detector is never sure of singing or of a whisper, which may be transcribed all the same.
        found = llm.detect_language(recording) or llm.detect_language(
            recording, speech_filter=checked.speech_filter
        )
        scores = list(found.items())
        language, probability = scores[0] if scores else ("en", 0.0)
        options["language"] = language if scores and not arguments["multilingual"] else None
        log.info("The language is %s, with a probability of %.2f", language, probability)
    given: dict[str, Any] = arguments | {"temperatures": translate.temperatures_of(arguments)}
    info = TranscriptionInfo(
        language=language,
        language_probability=probability,
        duration=recording.duration,
        duration_after_vad=_speech_seconds(recording, checked.speech_filter),
        all_language_probs=scores,
        transcription_options=TranscriptionOptions(
            *(given[field.name] for field in fields(TranscriptionOptions))
        ),
        vad_options=_vad_options(checked.speech_filter),
    )
    return _segments(llm, recording, clips, options, arguments), info


def _speech_seconds(recording: Recording, speech_filter: SpeechFilter | None) -> float:
    return AudioChunk.spoken(recording, 0, speech_filter).seconds if speech_filter else recording.duration


def _vad_options(used: SpeechFilter | None) -> VadOptions | None:
    if used is None:
        return None
    return VadOptions(used.threshold, min_silence_duration_ms=used.silence_ms, speech_pad_ms=used.padding_ms)


def _segments(
    llm: LLM,
    recording: Recording,
    clips: list[tuple[float, float]],
    options: dict[str, Any],
    arguments: dict[str, Any],
) -> Generator[Segment]:
    spans = [[round(min(time, recording.duration) * SAMPLE_RATE) for time in clip] for clip in clips]
    parts = ((start / SAMPLE_RATE, recording.read(start, stop)) for start, stop in spans if start < stop)
    # The program's own prints must stay where they go.
    bar = Progress(console=Console(stderr=True), redirect_stdout=False, disable=not arguments["log_progress"])
    task, number = bar.add_task("Transcribing"), 0
    with recording, bar:
        for offset, part in parts if clips else [(0.0, recording)]:
            stream = llm.transcribe_segments(
                part, on_progress=lambda done, total: bar.update(task, completed=done, total=total), **options
            )
            for segment in stream:
                number += 1
                yield converted(segment, number, offset, with_words=arguments["word_timestamps"])
            for warning in stream.transcript.warnings:
                log.warning("%s", warning)

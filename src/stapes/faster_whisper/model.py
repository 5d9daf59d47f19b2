"""`WhisperModel` and `BatchedInferencePipeline`."""

import logging
import os
from collections.abc import Generator, Sequence
from types import SimpleNamespace
from typing import Any

from rich.console import Console
from rich.progress import Progress

from stapes.audio.chunking import AudioChunk
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.errors import StartupError
from stapes.faster_whisper import arguments as translate
from stapes.faster_whisper.results import Segment, TranscriptionInfo, converted
from stapes.llm import LLM, AudioInput, open_recording
from stapes.models.names import SHORT_NAMES
from stapes.speech.options import TranscriptionOptions, make_options

log = logging.getLogger("faster_whisper")  # where its users look

Transcription = tuple[Generator[Segment], TranscriptionInfo]


def available_models() -> list[str]:
    return [name for name, full in SHORT_NAMES.items() if "whisper" in full]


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
        if use_auth_token not in (None, True):
            raise StartupError("use_auth_token is not supported; set HF_TOKEN")
        name = os.fspath(model_size_or_path)
        self.llm = LLM(
            translate.model_source(name, download_root, revision, local=local_files_only),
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
        audio: AudioInput,
        *,
        vad_filter: bool = False,
        vad_parameters: Any = None,
        language_detection_segments: int = 1,
        language_detection_threshold: float = 0.5,
    ) -> tuple[str, float, list[tuple[str, float]]]:
        """Stapes always listens to the speech alone, from all over the recording."""
        scores = list(self.llm.detect_language(audio).items())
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
    language, probability, scores = next(iter(checked.languages), None), 1.0, None
    if language is None:
        scores = list(llm.detect_language(recording).items())
        language, probability = scores[0] if scores else ("en", 0.0)
        options["language"] = language if scores and not arguments["multilingual"] else None
    vad = translate.vad_parameters(arguments["vad_parameters"])
    info = TranscriptionInfo(
        language=language,
        language_probability=probability,
        duration=recording.duration,
        duration_after_vad=_speech_seconds(recording, checked),
        all_language_probs=scores,
        transcription_options=SimpleNamespace(**arguments),
        vad_options=SimpleNamespace(**vad) if options["vad_filter"] else None,
    )
    return _segments(llm, recording, clips, options, arguments), info


def _speech_seconds(recording: Recording, options: TranscriptionOptions) -> float:
    if options.speech_filter is None:
        return recording.duration
    return AudioChunk.spoken(recording, 0, options.speech_filter).seconds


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

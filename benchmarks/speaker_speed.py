"""The time and memory that telling speakers apart takes: python -m benchmarks.speaker_speed RECORDING

The recording is transcribed once, and only the work on its speakers is measured.
"""

import argparse
import asyncio
import io
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.audio import SAMPLE_RATE, decode_audio
from stapes import Transcript
from stapes.audio.decode import from_array
from stapes.audio.recording import FRAME_SAMPLES, Recording
from stapes.config.engine_args import make_settings
from stapes.engine.client.async_engine import AsyncEngine
from stapes.models.registry import open_model
from stapes.speech.options import make_options
from stapes.speech.recognizers.registry import make_recognizer
from stapes.speech.recognizers.speakers import EngineSpeakerModels
from stapes.speech.speakers.diarization import with_speakers
from stapes.speech.transcription.transcriber import Transcriber

_RUNS = 3


def load_senko() -> Callable[[NDArray[np.float32]], object]:
    """Its own features need AVX-512, so they come from kaldi-native-fbank, which it is built on."""
    import kaldi_native_fbank as kaldi
    import senko

    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80

    def features(_: object, audio: NDArray[np.float32], clips: list[tuple[float, float]]) -> tuple[Any, ...]:
        parts = []
        for start, stop in clips:
            bank = kaldi.OnlineFbank(options)
            bank.accept_waveform(SAMPLE_RATE, audio[int(start * SAMPLE_RATE) : int(stop * SAMPLE_RATE)])
            levels = np.array([bank.get_frame(i) for i in range(bank.num_frames_ready)])
            parts.append(levels - levels.mean(0))
        frames = np.array([len(part) for part in parts])
        return np.concatenate(parts).ravel(), frames, (frames.cumsum() - frames) * 80, 80

    senko.Diarizer._extract_fbank_features = features
    return senko.Diarizer(device="cpu", warmup=False).diarize_samples


def repeated(recording: Recording, transcript: Transcript, count: int) -> tuple[Recording, Transcript]:
    file, segments = tempfile.TemporaryFile(), []  # noqa: SIM115 (the recording owns it)
    for index in range(count):
        file.write(recording.read(0, recording.num_samples).tobytes())
        shift = index * recording.duration
        for segment in transcript.segments:
            words = [replace(w, start=w.start + shift, end=w.end + shift) for w in segment.words]
            segments.append(replace(segment, words=words))
    file.flush()
    return Recording(file, np.tile(recording.speech, count)), replace(transcript, segments=segments)


async def measure(arguments: argparse.Namespace) -> None:
    settings, family = open_model(make_settings(model=arguments.model, spk_model=arguments.spk_model))
    engine, options, process = AsyncEngine(settings, None), make_options(spk=True), psutil.Process()
    await engine.start()
    models = EngineSpeakerModels(engine, settings)
    samples = decode_audio(io.BytesIO(arguments.recording.read_bytes()))
    samples = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES]
    recording = from_array(samples)
    transcript = await Transcriber(make_recognizer(engine, family), models).transcribe(recording, options)

    if arguments.senko:
        (senko := load_senko())(samples)  # It compiles its clustering on first use.
        for _ in range(_RUNS):
            start = time.perf_counter()
            await with_speakers(transcript, recording, models, options)
            middle = time.perf_counter()
            senko(samples)
            ours, theirs = middle - start, time.perf_counter() - middle
            print(
                f"{recording.duration:.0f} s: Stapes {ours:.1f} s, senko {theirs:.1f} s, {ours / theirs:.2f}"
            )
    for hours in arguments.hours:
        long, text = repeated(recording, transcript, math.ceil(hours * 3600 / recording.duration))
        start, before, peak = time.process_time(), process.memory_info().rss, 0
        task = asyncio.create_task(with_speakers(text, long, models, options))
        while not (await asyncio.wait([task], timeout=0.05))[0]:
            peak = max(peak, process.memory_info().rss - before)
        seconds, count = time.process_time() - start, len({s.speaker for s in task.result().segments})
        print(
            f"{long.duration / 3600:.1f} h: {seconds:.0f} core seconds, {peak / 1e6:.0f} MB, {count} speakers"
        )
        long.close()
    await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--spk-model")
    parser.add_argument("--senko", action="store_true", help="also time senko, which must be installed")
    parser.add_argument("--hours", type=float, nargs="+", default=[], help="repeat the recording for so long")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()

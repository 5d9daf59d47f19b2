"""The requests of the soak run. They are made from the package's own speech, so they need no data set."""

import base64
import io
import json
import wave
from dataclasses import dataclass, field, replace
from typing import Any

import av
import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks.audio import SAMPLE_RATE
from stapes.engine.probe import probe_clips

# Low, so that thousands of oversized requests cost little to send.
LIMIT_FLAGS = ("--max-upload-bytes", "2M", "--max-audio-seconds", "60", "--max-json-bytes", "2M")
_CHAT = "/v1/chat/completions"
JOBS, LIVE = "/v1/audio/jobs", "/ws"


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    route: str
    content_type: str
    body: bytes = field(repr=False)
    # For a request that is to give the same text as another, such as a job.
    same_as: "Case | None" = None


def upload(
    name: str, audio: bytes, route: str = "/v1/audio/transcriptions", part: str = "file", **fields: str
) -> Case:
    request = httpx.Request("POST", route, files={part: audio}, data=fields)
    return Case(name, route, request.headers["content-type"], request.read())


def json_body(name: str, body: Any, route: str = _CHAT) -> Case:
    return Case(
        name, route, "application/json", body if isinstance(body, bytes) else json.dumps(body).encode()
    )


def conversation(audio: bytes, **fields: Any) -> dict[str, Any]:
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(audio).decode()}}
    return {"messages": [{"role": "user", "content": [part]}], **fields}


def wav(samples: NDArray[np.float32]) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes((samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def silent_flac(seconds: int) -> bytes:
    """A small file that decodes to a long recording."""
    with av.open(file := io.BytesIO(), "w", format="flac") as container:
        stream = container.add_stream("flac", SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, SAMPLE_RATE), np.int16), "s16", "mono")
        frame.sample_rate = SAMPLE_RATE
        for second in range(seconds):
            frame.pts = second * SAMPLE_RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


@dataclass(frozen=True)
class Traffic:
    chats: bool
    extra_model: str | None = None
    # Of a hundred. The work lies in the good ones, so their share decides how long a run takes.
    good_share: float = 50

    @property
    def shares(self) -> dict[str, float]:
        good, rest = self.good_share, 100 - self.good_share
        work = {"good": 0.76 * good, "job": 0.08 * good, "live": 0.04 * good, "cancelled": 0.12 * good}
        return work | {"malformed": 0.9 * rest, "oversized": 0.1 * rest}

    def cases(self) -> dict[str, list[Case]]:
        speech = sorted((np.frombuffer(c.pcm(30 * SAMPLE_RATE), np.float32) for c in probe_clips()), key=len)
        short, longer, long = wav(speech[0]), wav(speech[1]), wav(np.concatenate(speech * 2))
        # Random weights would otherwise run on and be retried.
        brief = {"max_completion_tokens": "12", "fallback": "false"} if self.chats else {}
        good = [
            upload("plain", short, **brief),
            upload("streamed", short, stream="true", **brief),
            upload("word times", short, **{"timestamp_granularities[]": "word"}, **brief),
            upload("FunASR's route", short, "/asr", **brief),
            upload("penalty", longer, repetition_penalty="1.3", hotwords="kitchen", language="en", **brief),
            upload("seeded", longer, stream="true", temperature="0.3", seed="7", **brief),
            upload("beams", short, beam_size="2", **brief),
            upload("cut short", short[:50000], **brief),
            upload("silence", silent_flac(5), **brief),
        ] * 3 + [upload("two windows", long, stream="true", **brief)]
        good += [
            upload("Bazarr's route", short[44:], "/asr?encode=false&output=json", "audio_file", **brief)
        ] * 3
        jobs = [replace(upload("job", short, JOBS, **brief), same_as=good[0])]
        live = [Case("live", LIVE, "", short[44:])]
        if model := self.extra_model:
            good += [upload("other model", short, model=model, stream=on) for on in ("true", "false")] * 8
            jobs.append(replace(upload("other model's job", short, JOBS, model=model), same_as=good[-1]))
            live.append(Case("other model live", f"{LIVE}?model={model}", "", short[44:]))
        if self.chats:
            for stream in (False, True) * 5:
                good.append(json_body("chat", conversation(short, max_tokens=12, seed=1, stream=stream)))
        return {
            "good": good,
            "job": jobs,
            # Random weights have no text that is the same however the audio arrives.
            **({} if self.chats else {"live": live}),
            "malformed": [
                upload("empty", b""),
                upload("not audio", bytes(range(256)) * 9),
                upload("playlist", b"#EXTM3U\n#EXTINF:4,\na.aac\n"),
                upload("temperature", short, temperature="nan"),
                upload("penalty", short, repetition_penalty="0"),
                upload("language", short, language="klingon"),
                upload("job's language", short, JOBS, language="klingon"),
                Case("broken form", "/asr", "multipart/form-data; boundary=b", b"nonsense"),
                json_body("broken JSON", b'{"messages": ['),
                json_body("token id", {"prompt": [10**9]}, "/v1/completions"),
            ],
            "oversized": [
                upload("large", bytes(3 << 20)),
                upload("long", silent_flac(120)),
                json_body("large JSON", conversation(bytes(2 << 20))),
                json_body("deep JSON", b"[" * 100_000),
            ],
            "cancelled": [
                upload("plain", longer, **brief),
                replace(upload("job", longer, JOBS, **brief), same_as=upload("plain", longer, **brief)),
                upload("two windows", long, **brief),
                upload("streamed", long, stream="true", **brief),
            ],
        }

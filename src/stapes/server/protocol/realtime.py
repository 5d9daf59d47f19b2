"""The `session` object of OpenAI's realtime protocol, in both of its spellings."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

from stapes.audio.pcm import Encoding
from stapes.config.validation import validate
from stapes.errors import InvalidRequestError
from stapes.server.protocol.transcriptions import SERVER_VAD_NAMES
from stapes.speech.options import Terms
from stapes.utils import checks

LOGPROBS = "item.input_audio_transcription.logprobs"
_EXTRAS = (LOGPROBS, "tail", "words", "segments", "srt", "vtt")
_FORMATS: dict[str, tuple[Encoding, int]] = {
    **dict.fromkeys(["audio/pcm", "pcm16"], ("pcm16", 24000)),
    **dict.fromkeys(["audio/pcmu", "g711_ulaw"], ("mulaw", 8000)),
    **dict.fromkeys(["audio/pcma", "g711_alaw"], ("alaw", 8000)),
}
_FORMAT_NAMES = {"pcm16": "audio/pcm", "mulaw": "audio/pcmu", "alaw": "audio/pcma"}
_DELAYS_MS = {"minimal": 250, "low": 400, "medium": 500, "high": 1000, "xhigh": 2000}
_EAGERNESS_MS = {"high": 400, "auto": 800, "medium": 800, "low": 1600}
# Each timeout is an event, so a shorter one would flood the client.
_IDLE_MS = checks.number(int, 1000, 3_600_000)
_USUAL_DETECTION = {
    "type": "server_vad",
    "threshold": 0.5,
    "prefix_padding_ms": 300,
    "silence_duration_ms": 500,
}
_BETA = {
    "input_audio_format": "format",
    "input_audio_transcription": "transcription",
    "turn_detection": "turn_detection",
    "input_audio_noise_reduction": "noise_reduction",
}


_ALTERNATIVES = (("language", "languages"), ("delay", "chunk_ms"))
_WITHOUT_TURN_DETECTION = re.compile(r"(gpt-realtime-whisper|gpt-live-transcribe)(-\d{4}-\d\d-\d\d)?")


def leaves_turns_to_client(name: object) -> bool:
    """Whether OpenAI's model of that name detects no turns, so that its clients commit each one."""
    return isinstance(name, str) and _WITHOUT_TURN_DETECTION.fullmatch(name) is not None


def merged_options(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """A later option also replaces an earlier one that is its alternative."""
    replaced = {name for names in _ALTERNATIVES if any(later.get(each) for each in names) for name in names}
    return {name: value for name, value in earlier.items() if name not in replaced} | later


@dataclass(frozen=True)
class RealtimeSettings:
    encoding: Encoding = "pcm16"
    rate: int = 24000
    transcription: dict[str, Any] = field(default_factory=dict)
    detection: dict[str, Any] | None = field(default_factory=_USUAL_DETECTION.copy)  # None for commits alone
    include: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # about the last update

    @property
    def idle_timeout_ms(self) -> int | None:
        return self.detection.get("idle_timeout_ms") if self.detection else None

    def updated(self, session: Any) -> Self:
        """What an update leaves out stays as it was."""
        given = _object("session", session)
        checks.one_of("transcription")("session.type", given.pop("type", "transcription"))
        audio = _object("session.audio", given.pop("audio", {}))
        heard = _object("session.audio.input", audio.pop("input", {}))
        heard |= {name: given.pop(beta) for beta, name in _BETA.items() if beta in given}
        new = replace(self, warnings=())
        if "include" in given:
            extras = checks.list_of(checks.one_of(*_EXTRAS))("session.include", given.pop("include") or [])
            new = replace(new, include=tuple(extras))
        if "format" in heard:
            new = new._with_format(heard.pop("format"))
        if "transcription" in heard:
            asked = _object("transcription", heard.pop("transcription") or {})
            new = new.with_transcription(asked)
        if "turn_detection" in heard:
            new = new._with_detection(heard.pop("turn_detection"))
        if heard.pop("noise_reduction", None):
            new = new._warning("noise_reduction is not applied: the model hears the audio as it is")
        for name in ("modalities", "output_modalities"):
            if "audio" in checks.list_of(checks.one_of("text", "audio"))(name, given.pop(name, None) or []):
                new = new._warning(f"audio in {name} has no effect: a transcription session gives only text")
        _refuse_rest(given | audio | heard)
        return new

    def with_transcription(self, asked: dict[str, Any]) -> Self:
        merged = merged_options(self.transcription, asked)
        new = replace(
            self, transcription={name: value for name, value in merged.items() if value not in (None, "")}
        )
        # As at OpenAI. These models' clients leave turn_detection out, and would get each turn cut twice.
        is_new_model = asked.get("model") != self.transcription.get("model")
        if is_new_model and leaves_turns_to_client(asked.get("model")):
            return replace(new, detection=None)
        return new

    def _with_format(self, given: Any) -> Self:
        described = {"type": given} if isinstance(given, str) else _object("format", given)
        encoding, rate = _FORMATS[checks.one_of(*_FORMATS)("format.type", described.pop("type", "audio/pcm"))]
        rate = checks.number(int, 8000, 192_000)("format.rate", described.pop("rate", rate))
        _refuse_rest(described)
        return replace(self, encoding=encoding, rate=rate)

    def _with_detection(self, given: Any) -> Self:
        if given is None:
            return replace(self, detection=None)
        asked, new = _object("turn_detection", given), self
        detection = dict(self.detection or _USUAL_DETECTION)
        if (
            checks.one_of("server_vad", "semantic_vad")(
                "turn_detection.type", asked.pop("type", "server_vad")
            )
            != "server_vad"
        ):
            eagerness = checks.one_of(*_EAGERNESS_MS)("eagerness", asked.pop("eagerness", None) or "auto")
            detection["silence_duration_ms"] = _EAGERNESS_MS[eagerness]
            new = self._warning("semantic_vad is served as server_vad: turns end at pauses")
        for name in ("create_response", "interrupt_response"):
            if asked.pop(name, None):
                new = new._warning(f"{name} has no effect: a transcription session makes no responses")
        if "idle_timeout_ms" in asked:
            timeout = asked.pop("idle_timeout_ms")
            detection["idle_timeout_ms"] = None if timeout is None else _IDLE_MS("idle_timeout_ms", timeout)
        detection |= {name: asked.pop(name) for name in SERVER_VAD_NAMES if asked.get(name) is not None}
        _refuse_rest(asked)
        return replace(new, detection=detection)

    def _warning(self, text: str) -> Self:
        return replace(self, warnings=(*self.warnings, text))

    def option_fields(self) -> dict[str, Any]:
        """As `make_live_options` takes them."""
        fields = {name: value for name, value in self.transcription.items() if name != "model"}
        if "delay" in fields:
            fields.setdefault(
                "chunk_ms", _DELAYS_MS[checks.one_of(*_DELAYS_MS)("delay", fields.pop("delay"))]
            )
        if "keywords" in fields:
            terms = [validate(Terms, name, fields.pop(name, "")) for name in ("hotwords", "keywords")]
            fields["hotwords"] = [*terms[0], *terms[1]]
        detected = {
            ours: self.detection[theirs] for theirs, ours in SERVER_VAD_NAMES.items() if self.detection
        }
        for name in detected.keys() & fields.keys():
            raise InvalidRequestError(f"{name} is set by turn_detection, unless that is null", name)
        return detected | fields

    def described(self, session_id: str) -> dict[str, Any]:
        form = {
            "type": _FORMAT_NAMES[self.encoding],
            **({"rate": self.rate} if self.encoding == "pcm16" else {}),
        }
        heard = {"format": form, "transcription": self.transcription, "turn_detection": self.detection}
        return {
            "id": session_id,
            "object": "realtime.transcription_session",
            "type": "transcription",
            "audio": {"input": heard | {"noise_reduction": None}},
            "include": [name for name in self.include if name == LOGPROBS],
        }


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise checks.refusal(name, "an object", value)
    return dict(value)


def _refuse_rest(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if value is not None:
            raise InvalidRequestError(
                f"{checks.shown(name)} is not supported in a transcription session", name[:40]
            )

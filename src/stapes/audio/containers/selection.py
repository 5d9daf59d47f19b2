"""Which of a file's audio tracks is transcribed."""

from dataclasses import dataclass

from stapes.errors import InvalidRequestError
from stapes.utils.languages import language_code, language_name

_MAX_TRACKS_LISTED = 12  # in a warning or an error


@dataclass(frozen=True)
class TrackChoice:
    """What the caller asked for."""

    number: int | None = None  # counted from 1, as players do
    languages: tuple[str, ...] = ()  # codes; a track that is tagged with one of them is preferred


MAIN_TRACK = TrackChoice()


@dataclass(frozen=True, kw_only=True)
class TrackInfo:
    """What the container says of one track."""

    number: int
    tag: str
    is_default: bool
    is_secondary: bool  # a commentary, or a description for blind viewers
    is_decodable: bool

    @property
    def language(self) -> str | None:
        """None for a tag such as `und`, which names no language that we know."""
        code = language_code(self.tag)
        return code if language_name(code) else None


def choose_track(tracks: list[TrackInfo], choice: TrackChoice, warnings: list[str]) -> TrackInfo:
    """The track with the given number, else one in a given language, else the default one."""
    if not tracks:
        raise InvalidRequestError("the file has no audio stream", param="file")
    if choice.number is not None:
        return _track_by_number(tracks, choice.number)
    decodable = [track for track in tracks if track.is_decodable]
    if not decodable:
        raise InvalidRequestError("the audio cannot be decoded: its codec is not supported", param="file")
    chosen = max(decodable, key=_preference)
    if tagged := [track for track in decodable if track.language in choice.languages]:
        best = max(tagged, key=_preference)
        # A main track without a tag is more likely the dialogue in that language than a commentary is.
        if chosen.language or not best.is_secondary:
            chosen = best
    if len(tracks) > 1:
        warning = f"The file has {len(tracks)} audio tracks, and only track {chosen.number} was used."
        if any(track.language for track in tracks):
            warning += f" Choose another with audio_track: {_describe(tracks)}."
        warnings.append(warning)
    return chosen


def is_every_players_choice(tracks: list[TrackInfo], chosen: TrackInfo) -> bool:
    """Some players take the first track and others the default one, so only a track that is both is sure."""
    default = max(tracks, key=lambda track: track.is_default)
    return chosen == tracks[0] == default == max(tracks, key=_preference)


def _preference(track: TrackInfo) -> tuple[bool, bool]:
    return not track.is_secondary, track.is_default


def _track_by_number(tracks: list[TrackInfo], number: int) -> TrackInfo:
    if number > len(tracks):
        held = "one audio track" if len(tracks) == 1 else f"{len(tracks)} audio tracks: {_describe(tracks)}"
        raise InvalidRequestError(f"audio_track is {number}, but the file has only {held}", "audio_track")
    if not tracks[number - 1].is_decodable:
        message = f"audio track {number} cannot be decoded: its codec is not supported"
        raise InvalidRequestError(message, param="audio_track")
    return tracks[number - 1]


def _describe(tracks: list[TrackInfo]) -> str:
    """List the tracks for a message. It shows only our own names of languages, as a tag may hold any text."""
    return ", ".join(
        f"{track.number} ({language_name(track.language or '') or 'no known language'})"
        for track in tracks[:_MAX_TRACKS_LISTED]
    )

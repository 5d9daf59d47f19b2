"""Which of several audio tracks is heard."""

import pytest

from stapes.audio.containers.selection import TrackChoice, TrackInfo, choose_track
from stapes.audio.decode import decode
from stapes.errors import InvalidRequestError
from stapes.speech.options import make_options
from tests.audio.media import amplitude, encode, samples_of, tone

HERTZ = (300, 600, 900)


def dubbed(container="matroska", codec="flac", tags=("ger", "eng", "fre")):
    return encode(container, codec, *(tone(0.5, hertz=hertz) for hertz in HERTZ), tags=tags, default_track=0)


def track_heard(file, **options):
    samples = samples_of(decode(file, track=make_options(**options).track))
    return 1 + max(range(3), key=lambda index: amplitude(samples, HERTZ[index]))


@pytest.mark.parametrize(
    ("container", "codec"), [("matroska", "flac"), ("mp4", "aac"), ("mpegts", "aac"), ("webm", "libopus")]
)
def test_the_language_picks_the_track_that_is_tagged_with_it(container, codec):
    file = dubbed(container, codec)
    assert [track_heard(file, language=name) for name in ("de", "en-GB", "French")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "track"),
    [
        ({}, 1),
        ({"language": "es"}, 1),
        ({"languages": "es,fr"}, 3),
        ({"languages": "en,de"}, 1),
        ({"audio_track": 3}, 3),
        ({"audio_track": 1, "language": "en"}, 1),
    ],
)
def test_a_number_wins_over_a_language_and_that_over_the_default(options, track):
    assert track_heard(dubbed(), **options) == track


def test_the_other_tracks_are_named_unless_one_was_asked_for_by_number():
    file = dubbed(tags=("deu", "eng", "<b>"))
    with decode(file) as default, decode(file, track=TrackChoice(2)) as second:
        assert "audio_track: 1 (German), 2 (English), 3 (no known language)" in default.warnings[0]
        assert second.warnings == []


def test_a_track_that_the_file_lacks_is_refused():
    with pytest.raises(InvalidRequestError, match=r"audio_track is 4, .* 3 \(French\)") as caught:
        decode(dubbed(), track=TrackChoice(4))
    assert caught.value.param == "audio_track"


@pytest.mark.parametrize(("main_tag", "chosen"), [("eng", 2), ("und", 2), ("ger", 1)])
def test_a_commentary_is_taken_only_if_the_main_track_is_in_another_language(main_tag, chosen):
    tracks = [
        TrackInfo(number=1, tag="eng", is_default=True, is_secondary=True, is_decodable=True),
        TrackInfo(number=2, tag=main_tag, is_default=False, is_secondary=False, is_decodable=True),
    ]
    assert choose_track(tracks, TrackChoice(languages=("en",)), []).number == chosen

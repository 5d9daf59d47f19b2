"""The forms that a chat message may take."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes import InvalidRequestError
from stapes.config.validation import validate
from stapes.generation.media_urls import MediaUrl
from stapes.generation.messages import Media, Messages


def read(content, **keys):
    [message] = validate(Messages, "messages", [{"role": "user", "content": content, **keys}])
    return [part.read() for part in message.content]


@pytest.mark.parametrize("content", ["a", ["a"], {"text": "a"}, [{"type": "text", "text": "a", "uuid": 1}]])
def test_the_short_forms_of_a_text(content):
    assert read(content, tool_calls=[], refusal=None, name="") == ["a"]


def test_the_forms_of_a_clip_and_of_a_tensor():
    clips = read([{"input_audio": {"data": "QU\nJD", "format": "wav"}}, {"audio_url": "data:;base64,QUJD"}])
    assert [clip.content.read() for clip in clips] == [b"ABC"] * 2
    assert read({"audio_url": {"url": "file:///a", "detail": 1}}) == [Media("audio", MediaUrl("file:///a"))]
    assert read({"audio_embeds": {"audio_embeds": "QUJD"}}) == [Media("audio_embeds", b"ABC")]


@pytest.mark.parametrize(
    ("content", "keys", "complaint"),
    [
        ("a", {"role": "tool"}, "role must be one of system, developer, user, assistant, not 'tool'"),
        ("a", {"tool_calls": [1]}, "'tool_calls' is not supported in a message"),
        ("\ud800", {}, "content.text must be valid Unicode text"),
        ({"type": "image_url"}, {}, "a content part must be text, input_audio"),
        ({"input_audio": {"format": "wav"}}, {}, "content.input_audio.data is required"),
        ({"input_audio": {"data": "QUJ"}}, {}, "not valid base64"),
        ({"type": "prompt_embeds", "data": [1]}, {}, "must be one tensor"),
    ],
)
def test_a_bad_message_is_refused_with_the_cause(content, keys, complaint):
    with pytest.raises(InvalidRequestError, match=complaint) as caught:
        read(content, **keys)
    assert caught.value.param == "messages"


WORDS = st.sampled_from(["type", "text", "input_audio", "audio_url", "audio_embeds", "data", "url", "\ud800"])


@settings(max_examples=150)
@given(
    st.recursive(
        st.none() | st.integers(0, 1) | WORDS,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
        max_leaves=4,
    )
)
def test_any_content_is_read_or_refused_as_messages(content):
    try:
        parts = read(content)
    except InvalidRequestError as error:
        assert error.param == "messages"
        assert str(error).isprintable()
    else:
        assert all(isinstance(part, str | Media) for part in parts)

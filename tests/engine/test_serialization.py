import io
from typing import get_args

from stapes.engine import messages
from stapes.engine.sampling import Sampling
from stapes.engine.serialization import encode_frame, read_frame
from stapes.models.prompt import Audio, Boosts, Choice, Embeddings, TokenProbe, Tokens

CLIP = Audio(bytes(range(8)), fold=True)
PROMPT = (CLIP, Tokens((1, 2)), TokenProbe(3), Embeddings(bytes(8), 2), Choice((4, 5), ((), (6, 7))))
MESSAGES = [
    messages.GenerateRequest(
        PROMPT, 9, Sampling(0.5, seed=-(2**63)), banned_phrases=((1,), (2, 3)), logit_bias=((4, -0.1),)
    ),
    messages.AudioRequest(CLIP, 160, Boosts(bytes(4), bytes(4), bytes(4), bytes(4), bytes(2))),
    messages.SpeakerRequest((CLIP, CLIP), "segmentation", "model.onnx"),
    messages.TensorRequest(b"PK", float("inf")),
    messages.ProfileRequest(True, "name"),
    messages.Abort(1),
    messages.ShareCores(2),
    messages.Step(),
    messages.EngineOutput(1, (5,), (-0.1,), (((5, -0.1), (6, -float("inf"))),), spans=((0, 320),)),
    messages.Rows(1, bytes(8), 2),
    messages.Failure(1, "no", invalid=True, param="prompt"),
    messages.EngineInfo("cpu", None, "float16", "int8", True, 2, 448, 64),
    messages.CannotStart("no"),
]


def test_every_message_arrives_as_it_was_sent():
    assert {type(message) for message in MESSAGES} == set(get_args(messages.Message))
    assert read_frame(io.BytesIO(encode_frame(MESSAGES))) == MESSAGES


def test_a_frame_that_was_cut_short_reads_as_the_end():
    frame = encode_frame(MESSAGES)
    assert [read_frame(io.BytesIO(frame[:length])) for length in (0, 2, 4, len(frame) - 1)] == [[]] * 4

"""Tokenizers that write a space as a mark of their own, and a rare character as its bytes."""

import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from stapes import LLM, SamplingParams
from stapes.models.files import ModelFiles
from stapes.models.text_tokenizer import TextTokenizer

SPACE = "\u2581"


def save_sentencepiece(folder, *, metaspace=False):
    """As Llama 2 publishes it, or with the newer Metaspace steps."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, "a", "b", SPACE + "a", SPACE + "b"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(SPACE, "a"), (SPACE, "b")], byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    else:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        )
        tokenizer.decoder = decoders.Sequence(
            [
                decoders.Replace(SPACE, " "),
                decoders.ByteFallback(),
                decoders.Fuse(),
                decoders.Strip(" ", 1, 0),
            ]
        )
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return vocabulary


@pytest.mark.parametrize("metaspace", [False, True])
def test_the_bytes_of_the_tokens_make_up_the_text(tmp_path, metaspace):
    save_sentencepiece(tmp_path, metaspace=metaspace)
    tokenizer = TextTokenizer(ModelFiles(str(tmp_path)))
    tokens = [*tokenizer.encode("ab b  é日\n"), tokenizer.eos_token_id, 9999]
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == " ab b  é日\n</s>"


def test_a_completion_and_its_tokens_keep_their_spaces(saved, tmp_path):
    folder = shutil.copytree(saved("llama")[0], tmp_path / "model")
    word = save_sentencepiece(folder)[SPACE + "b"]
    with LLM(folder, dtype="float32") as llm:
        [result] = llm.generate("a", SamplingParams(max_tokens=2, allowed_token_ids=[word], logprobs=0))
    [output] = result.outputs
    assert (output.text, [entry[word].decoded_token for entry in output.logprobs]) == (" b b", [" b", " b"])

"""transformers with torch.compile: a compiled encoder, and a static cache, which compiles its steps."""

import torch
import transformers

from benchmarks.gpu.models import (
    AFTER_AUDIO,
    AUDIO_TOKEN,
    BEFORE_AUDIO,
    CHOICES_PER_TOKEN,
    WHISPER_OPENING,
    Clip,
    config_of,
    is_whisper,
    tokens_for,
)

_MAX_TOKENS = 104  # more than a full window gets


class Baseline:
    def __init__(self, model: str, device: str, batch: int, *, small: bool, compiles: bool) -> None:
        self._device, self._batch, self._is_whisper = device, batch, is_whisper(model)
        self._dtype = (
            torch.float32 if device == "cpu" else torch.float16 if self._is_whisper else torch.bfloat16
        )
        config = transformers.AutoConfig.for_model(**config_of(model, small=small))
        kind = (
            transformers.AutoModelForSpeechSeq2Seq if self._is_whisper else transformers.AutoModelForSeq2SeqLM
        )
        with torch.device(device):
            self._model = kind.from_config(config, dtype=self._dtype).eval()
        self._features = transformers.WhisperFeatureExtractor(feature_size=128)
        self._generation = transformers.GenerationConfig(
            disable_compile=not compiles,
            pad_token_id=0,
            eos_token_id=0,
            decoder_start_token_id=WHISPER_OPENING[0],
        )
        # One for all batches, or the step's graph would be recorded anew whenever its addresses moved.
        text = config.get_text_config(decoder=True)
        own_length = _MAX_TOKENS + (
            len(WHISPER_OPENING) if self._is_whisper else len(BEFORE_AUDIO + AFTER_AUDIO) + 750
        )
        self._cache = transformers.StaticCache(text, own_length)
        if self._is_whisper:
            self._cache = transformers.EncoderDecoderCache(self._cache, transformers.StaticCache(text, 1500))
        # By itself, Qwen2-Audio computes logits at every position of its prompt.
        self._model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][:, -1:])
        for module in self._model.modules():
            if compiles and type(module).__name__.endswith("EncoderLayer"):
                module.compile()  # The layers share one compilation.

    @torch.inference_mode()
    def run_all(self, clips: list[Clip]) -> None:
        """Longest first, so that batches need little padding.

        In its favour, a batch writes its clips' mean number of tokens and does not wait for the longest.
        """
        ordered = sorted(clips, key=len, reverse=True)
        for first in range(0, len(ordered), self._batch):
            batch = ordered[first : first + self._batch]
            self._generation.min_new_tokens = self._generation.max_new_tokens = tokens_for(batch)
            assert self._generate(batch).cpu().shape[1] == tokens_for(batch)

    def _generate(self, clips: list[Clip]) -> torch.Tensor:
        features = self._features(
            clips, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, device=self._device
        )
        inputs = {"input_features": features.input_features.to(self._dtype)}
        if self._is_whisper:
            prompts = inputs["decoder_input_ids"] = torch.tensor([WHISPER_OPENING] * len(clips))
        else:
            rows = (((features.attention_mask.sum(1) - 1) // 2 + 1) // 2).tolist()
            tokens = [torch.tensor([*BEFORE_AUDIO, *[AUDIO_TOKEN] * count, *AFTER_AUDIO]) for count in rows]
            prompts = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_side="left")
            inputs |= {"input_ids": prompts, "attention_mask": (prompts > 0).long()}
            inputs["feature_attention_mask"] = features.attention_mask
        self._cache.reset()
        # Whisper's own `generate` adds long-form logic, which would only slow it down here.
        output = transformers.GenerationMixin.generate(
            self._model,
            generation_config=self._generation,
            past_key_values=self._cache,
            **{name: tensor.to(self._device) for name, tensor in inputs.items()},
        )
        return output[:, prompts.shape[1] :]


class ParakeetBaseline:
    """The encoder's layers are compiled. transformers' loop for a transducer has no cache to compile."""

    def __init__(self, model: str, device: str, batch: int, *, small: bool, compiles: bool) -> None:
        self._device, self._batch = device, batch
        self._dtype = torch.float32 if device == "cpu" else torch.bfloat16
        config = transformers.AutoConfig.for_model(**config_of(model, small=small))
        with torch.device(device):
            self._model = transformers.ParakeetForTDT(config).to(self._dtype).eval()
        self._model.generation_config.update(
            decoder_start_token_id=config.blank_token_id, suppress_tokens=[config.vocab_size]
        )
        self._features = transformers.ParakeetFeatureExtractor(feature_size=128)
        for layer in self._model.encoder.layers if compiles else ():
            layer.compile(dynamic=True)

    @torch.inference_mode()
    def run_all(self, clips: list[Clip]) -> None:
        ordered = sorted(clips, key=len, reverse=True)
        for first in range(0, len(ordered), self._batch):
            batch = ordered[first : first + self._batch]
            inputs = self._features(
                batch, sampling_rate=16000, return_tensors="pt", return_attention_mask=True
            )
            choices = CHOICES_PER_TOKEN * tokens_for(batch)
            output = self._model.generate(**inputs.to(self._device, self._dtype), max_new_tokens=choices)
            assert output.sequences.cpu().shape[1] == choices + 1

"""The parts of a chat request."""

import base64
import io

import torch

from tests.spoken import wav_bytes


def encoded(data):
    return base64.b64encode(data).decode()


def saved_tensor(value):
    torch.save(value, file := io.BytesIO())
    return encoded(file.getvalue())


def audio(samples):
    return {"type": "input_audio", "input_audio": {"data": encoded(wav_bytes(samples)), "format": "wav"}}


def user(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]

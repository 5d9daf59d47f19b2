"""Export Parakeet's encoder and quantise it in two ways: export_onnx CHECKPOINT OUTPUT"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic


class Encoder(torch.nn.Module):
    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(checkpoint, attn_implementation="eager").encoder

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.encoder(features).last_hidden_state


def export(checkpoint: str, path: str) -> None:
    encoder = Encoder(checkpoint).eval().requires_grad_(False)
    torch.onnx.export(
        encoder,
        (torch.randn(1, 200, encoder.encoder.config.num_mel_bins),),
        path,
        input_names=["features"],
        dynamic_axes={"features": {1: "frames"}},
        opset_version=17,
        dynamo=False,
    )


def main(checkpoint: str, output: Path) -> None:
    output.mkdir()
    with tempfile.TemporaryDirectory(dir=output) as folder:
        export(checkpoint, exact := f"{folder}/encoder.onnx")
        quantize_dynamic(
            exact, output / "per-channel.onnx", op_types_to_quantize=["MatMul"], per_channel=True
        )
        quantize_dynamic(exact, output / "dynamic.onnx", weight_type=QuantType.QUInt8)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

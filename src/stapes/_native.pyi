from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_Result = TypeVar("_Result")
_Floats = NDArray[np.float32]

# Norm epsilon (None for no norm), scale per channel, whether the norm removes the mean.
_Prologue = tuple[float | None, Tensor, bool]
# Bias, the activation's name, residual.
_Epilogue = tuple[Tensor | None, str | None, Tensor | None]

class Kernels:
    name: str
    int8_panel: int
    float_panel: int
    convolution_panel: int
    def quantize_weight(
        self, weight: Tensor, channel_scale: Tensor, out: Tensor, scales: Tensor, /
    ) -> None: ...
    def pack_int8(self, weight: Tensor, packed: Tensor, /) -> None: ...
    def int8_linear(
        self,
        x: Tensor,
        prologue: _Prologue,
        packed: Tensor,
        weight_scales: Tensor,
        epilogue: _Epilogue,
        out: Tensor,
        /,
    ) -> None: ...
    def quantize_rows(self, x: Tensor, prologue: _Prologue, out: Tensor, scales: Tensor, /) -> None: ...
    def dequantize(
        self, sums: Tensor, row_scales: Tensor, weight_scales: Tensor, epilogue: _Epilogue, out: Tensor, /
    ) -> None: ...
    def float_linear(self, x: Tensor, packed: Tensor, epilogue: _Epilogue, out: Tensor, /) -> None: ...
    def serial_float_linear(
        self, x: _Floats, packed: _Floats, epilogue: tuple[_Floats, None, None], out: _Floats, /
    ) -> None: ...
    def lstm(self, gates: _Floats, packed: _Floats, state: _Floats, out: _Floats, /) -> None: ...
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets: Tensor,
        key_bias: Tensor | None,
        shared: tuple[Tensor, Tensor, Tensor, Tensor] | None,
        head_size: int,
        bits: int,
        out: Tensor,
        /,
    ) -> None: ...
    def gated_silu(self, x: Tensor, out: Tensor, /) -> None: ...
    def rotate_heads(
        self, x: Tensor, turns: Tensor, norm_weight: Tensor | None, epsilon: float, out: Tensor, /
    ) -> None: ...
    def depthwise(self, x: Tensor, taps: Tensor, out: Tensor, /) -> None: ...
    def relative_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        position_bias: Tensor,
        offsets: Tensor,
        head_size: int,
        out: Tensor,
        /,
    ) -> None: ...
    def gated_depthwise(
        self, x: Tensor, taps: Tensor, bias: Tensor, offsets: Tensor, out: Tensor, /
    ) -> None: ...
    def halve(self, x: Tensor, bins: int, filters: Tensor, out: Tensor, /) -> None: ...
    def halve_twice(
        self, features: Tensor, first_filters: Tensor, second_filters: Tensor, out: Tensor, /
    ) -> None: ...
    def lstm_cell(self, gates: Tensor, cell: Tensor, out: Tensor, /) -> None: ...
    def bidirectional_lstm(self, gates: Tensor, packed: Tensor, steps: int, out: Tensor, /) -> None: ...
    def convolution(
        self,
        x: Tensor,
        sources: Tensor,
        packed: Tensor,
        bias: Tensor,
        relu: bool,
        residual: Tensor | None,
        out: Tensor,
        /,
    ) -> None: ...
    def write_cache(self, k: Tensor, v: Tensor, slots: Tensor, cache: Tensor, /) -> None: ...
    def paged_attention(
        self,
        q: Tensor,
        cache: Tensor,
        pages: Tensor,
        page_starts: Tensor,
        lengths: Tensor,
        key_bias: Tensor | None,
        out: Tensor,
        /,
    ) -> None: ...

class Recording:
    def record(self, function: Callable[[], _Result], /) -> _Result: ...
    def replay(self) -> None: ...

def supported_kernels() -> list[Kernels]: ...
def share_threads_with(library: str, /) -> bool: ...
def thread_count() -> int: ...
def meet(counters: Tensor, rank: int, turn: int, /) -> None: ...

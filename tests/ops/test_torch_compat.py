"""Each of these fails when a release of PyTorch changes a private name that we use."""

from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
import torch

from stapes.ops import torch_compat


def test_the_int8_product_is_exact():
    a, b = (torch.randint(-64, 64, shape, dtype=torch.int8) for shape in [(40, 128), (24, 128)])
    product = torch_compat.int8_matmul(a, b.T)
    assert product.dtype == torch.int32
    assert torch.equal(product, a.int() @ b.int().T)


def test_the_extension_is_a_shared_library():
    path = torch_compat.extension_path()
    assert Path(path).is_file()
    assert path.endswith(tuple(EXTENSION_SUFFIXES))


def test_a_named_call_is_an_event_with_its_shapes_and_values():
    seen = [torch_compat.is_profiling()]
    with torch.profiler.profile(record_shapes=True) as profile:
        torch_compat.run_named(
            "ours", lambda: seen.append(torch_compat.is_profiling()), [torch.zeros(3, 5)], {"flops": 7}
        )
    assert [*seen, torch_compat.is_profiling()] == [False, True, False]
    [event] = [event for event in profile.events() if event.name == "ours"]
    assert (event.input_shapes, event.kwinputs) == ([[3, 5]], {"flops": 7})


def test_inductor_lists_its_options():
    assert "max_autotune" in torch_compat.inductor_options()


def test_compiling_is_bounded_shares_variants_between_sizes_and_can_be_stopped():
    def double(x):
        return 2 * x

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: [-output for output in graph(*inputs)]  # The sign shows that it ran.

    graphs = []
    compiled = torch.compile(double, backend=backend, dynamic=True, fullgraph=True)
    with torch_compat.compiling_dynamic_shapes(max_variants=1):
        compiled(torch.ones(4, 4))
        compiled(torch.ones(3, 5))
        with pytest.raises(Exception, match="fullgraph") as refusal:
            compiled(torch.ones(7))
    assert "RecompileLimit" in refusal.typename
    assert len(graphs) == 1

    frozen = torch_compat.without_compiling(double)
    assert (frozen(torch.ones(6, 2)).max(), frozen(torch.ones(7)).max(), len(graphs)) == (-2, 2, 1)

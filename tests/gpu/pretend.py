"""A GPU to test on where there is none. It computes on the CPU, but keeps a real device's rules.

Its tensors say that they are on `meta`. They mix with no others, a download is rubbish until its event has
been waited for, and a graph replays what it recorded on the very same memory.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE, CPU = torch.device("meta", 0), torch.device("cpu")
aten = torch.ops.aten
_COPIES = (aten.copy_, aten._to_copy, aten.to)
_WAITS = (aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten._unique2)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside `PretendGpu`")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({tuple(self.shape)})"


def _held(value):
    if isinstance(value, torch.device):
        return CPU
    return value.held if isinstance(value, OnDevice) else value


class PretendGpu(TorchDispatchMode):
    """It is also what `torch.get_device_module` gives."""

    def __init__(self, total):
        super().__init__()
        self.total = total
        self.waits = self.replays = self.launches = 0
        self.operations = 0  # of PyTorch on the device, each of which launches a kernel or a copy
        self.broken = False
        self._recording = None
        self._arriving = []
        self._sizes, self._peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        own = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
        named = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        to_device = named[0].type == DEVICE.type if named else bool(own)
        if not (own or to_device):
            return func(*args, **kwargs)
        if self.broken:
            raise RuntimeError("an illegal memory access was encountered")
        is_copy = func.overloadpacket in _COPIES
        crosses = is_copy and (len(own) < len(tensors) or not to_device)
        if not is_copy and any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in tensors):
            raise RuntimeError(f"{func} was given tensors on two devices")
        names = (argument.name for argument in func._schema.arguments)
        is_queued = (dict(zip(names, args, strict=False)) | kwargs).get("non_blocking")
        has_mask = "index" in func.__name__ and any(tensor.dtype == torch.bool for tensor in tensors)
        waits = (crosses and not is_queued) or has_mask or func.overloadpacket in _WAITS
        self.waits += waits
        self.operations += crosses or not func.is_view
        if self._recording is not None and (waits or crosses):
            raise RuntimeError(f"{func} cannot be captured")

        plain_args, plain_kwargs = tree_map(_held, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if crosses and func.overloadpacket is not aten.copy_:
            result = result.clone()
        if self._recording is not None:
            self._recording.append(lambda: _refill(result, func(*plain_args, **plain_kwargs)))
        if not to_device:
            if is_queued:
                self._arriving.append((result, result.clone()))
                result.fill_(-7)
            return result
        same = {id(tensor.held): tensor for tensor in own}
        return tree_map_only(
            torch.Tensor, lambda t: same[id(t)] if id(t) in same else self._placed(t), result
        )

    def _placed(self, tensor):
        if id(storage := tensor.untyped_storage()) not in self._sizes:
            if self.memory_reserved() + storage.nbytes() > self.total:
                raise torch.OutOfMemoryError("the GPU is out of memory")
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._sizes.pop, id(storage))
            self._peak = max(self._peak, self.memory_reserved())
        return OnDevice(tensor)

    def launch(self, run, args, kwargs):
        """A Triton kernel."""
        assert all(isinstance(arg, OnDevice) for arg in args if isinstance(arg, torch.Tensor))
        plain = [_held(arg) for arg in args]
        self.launches += 1
        if self._recording is not None:
            self._recording.append(lambda: run(*plain, **kwargs))
        with _disable_current_modes():
            run(*plain, **kwargs)

    def Event(self):
        gpu = self

        class Event:
            def record(self):
                self.arriving, gpu._arriving = gpu._arriving, []

            def synchronize(self):
                for target, values in self.arriving:
                    target.copy_(values)

        return Event()

    def CUDAGraph(self):
        gpu = self

        class Graph(list):
            def replay(self):
                gpu.replays += 1
                with _disable_current_modes():
                    for step in self:
                        step()

        return Graph()

    @contextmanager
    def graph(self, graph, pool, capture_error_mode):
        self._recording = graph
        try:
            yield
        finally:
            self._recording = None

    def memory_reserved(self):
        return sum(self._sizes.values())

    def max_memory_reserved(self):
        return self._peak

    def reset_peak_memory_stats(self):
        self._peak = self.memory_reserved()

    def mem_get_info(self):
        return self.total - self.memory_reserved(), self.total

    def is_bf16_supported(self, including_emulation):
        return True

    def empty_cache(self):
        pass

    graph_pool_handle = empty_cache


def _refill(old, new):
    for target, source in zip(tree_leaves(old), tree_leaves(new), strict=True):
        if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
            target.copy_(source)

import json
import logging
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from stapes import StartupError
from stapes.ops.backend import LayerNorm, LinearWeights, Precision
from stapes.ops.cache import CacheShape, PagedCache
from stapes.ops.cpu import weight_cache
from stapes.ops.cpu.linear import round_to_int8
from stapes.ops.cpu.weight_store import discard_cached_weights
from stapes.ops.select import make_backend
from stapes.utils.files import FileState
from stapes.utils.native import chosen_kernels

INT8 = Precision(torch.float16, int8=True)
X = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))


class Model:
    """One layer, which counts how often it is read from its checkpoint."""

    def __init__(self, source):
        self.source, self.reads = source, 0
        source.write_bytes(b"weights")
        norm = LayerNorm(torch.rand(200) + 0.5, torch.randn(200), 1e-5)
        self.weights = LinearWeights(torch.randn(40, 200), torch.randn(40), norm, activation="gelu")

    def load(self):
        self.reads += 1
        return self.weights

    def start(self, key="layer", precision=INT8):
        return make_backend(precision, sources=[FileState.of(self.source)]).linear(self.load, key)

    def is_right(self, **how):
        return torch.equal(self.start(**how)(X), make_backend(INT8).linear(lambda: self.weights)(X))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STAPES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path, cache):
    return Model(tmp_path / "model.safetensors")


def layers_in(cache):
    return list(cache.glob("weights/*/*.safetensors"))


@pytest.mark.parametrize("plain", [False, True])
def test_a_second_start_gives_the_same_bits_without_the_checkpoint(model, monkeypatch, kernels, plain):
    monkeypatch.setenv("STAPES_ISA", kernels.name)
    if plain:
        model.weights = LinearWeights(model.weights.weight)
    assert model.is_right()
    assert model.is_right()
    assert model.reads == 1


def test_damage_anywhere_is_mended(model, cache):
    model.start()
    (path,) = layers_in(cache)
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    damaged = [b"", whole[:5], whole[:-1], whole + b"x", whole[:header] + bytes(len(whole) - header)]
    for place in [*range(0, header, 3), *range(header, len(whole), 97)]:
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    damaged.append(whole[:-16] + whole[-8:] + whole[-16:-8])
    for content in damaged:
        path.write_bytes(content)
        assert model.is_right()
        reads = model.reads
        assert model.is_right()
        assert model.reads == reads


def test_a_running_layer_does_not_need_its_file(model, cache):
    model.start()
    layer = model.start()
    wanted = layer(X)
    shutil.rmtree(cache)
    model.weights.weight.neg_()
    model.start()
    assert torch.equal(layer(X), wanted)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_is_read_and_brought_up_to_date(model, cache, version):
    model.start()
    (path,) = layers_in(cache)
    fields = vars(round_to_int8(chosen_kernels(), model.weights))
    tensors = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    activation = {"gelu": True} if version == 1 else {"activation": "gelu"}
    settings = json.dumps({"epsilon": 1e-5, "centred": True, **activation, "many_rows": False})
    checksum = weight_cache.WeightCache([FileState.of(model.source)], "")._checksum(
        version, "layer", settings, tensors
    )
    save_file(tensors, path, {"format_version": str(version), "settings": settings, "checksum": checksum})
    assert model.is_right() and model.is_right()
    assert model.reads == 1
    with safe_open(path, "pt") as file:
        assert file.metadata()["format_version"] == "3"
        assert file.get_tensor("values").data_ptr() % 64 == 0


def test_a_decoders_layer_leaves_its_file_after_some_steps(model, cache):
    class Decoder:
        def layers(self, x, _):
            return layer(x)

    ops = make_backend(INT8, sources=[FileState.of(model.source)])
    layer, decoder, pool = (
        ops.linear(model.load, "layer"),
        Decoder(),
        PagedCache(CacheShape(1, 1, 16), 1, torch.int8),
    )
    wanted = layer(X[:1])
    assert str(cache) in Path("/proc/self/maps").read_text()
    assert all(torch.equal(ops.decode(decoder.layers, X[:1], pool), wanted) for _ in range(20))
    assert str(cache) not in Path("/proc/self/maps").read_text()


def test_a_large_table_is_read_from_its_file_by_rows(model, cache):
    def start(load):
        return make_backend(INT8, sources=[FileState.of(model.source)]).embedding(load, "table")

    table, rows = torch.randn(70_000, 128), torch.tensor([69_999, 0, 5, 5])
    lookups = [start(lambda: table), start(lambda: 1 / 0)]
    shutil.rmtree(cache)
    for lookup in lookups:
        assert torch.equal(lookup(rows), table[rows].half().float())
        assert lookup(rows[:0]).shape == (0, 128)


def test_constants_are_computed_once_for_each_precision(model):
    def constants(precision):
        ops = make_backend(precision, sources=[FileState.of(model.source)])
        return ops.constants(lambda: {"a": torch.randn(3)}, "key")["a"].tolist()

    assert constants(INT8) == constants(INT8) != constants(Precision())


def test_a_changed_checkpoint_replaces_its_layers_even_with_the_old_size_and_time(model, cache):
    model.start()
    before = model.source.stat()
    model.weights.weight.neg_()
    while model.source.stat().st_ctime_ns == before.st_ctime_ns:
        model.source.write_bytes(b"WEIGHTS")
    os.utime(model.source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.is_right()
    assert len(layers_in(cache)) == 1


@pytest.mark.parametrize("version", ["FORMAT_VERSION", "NUMERICS_VERSION", "__version__"])
def test_another_version_is_made_again(model, monkeypatch, version):
    model.start()
    monkeypatch.setattr(weight_cache, version, "another")
    assert model.is_right()
    assert model.reads == 2


def test_one_layers_file_cannot_stand_for_another(model, cache):
    model.start("first")
    (first,) = layers_in(cache)
    model.weights.weight.neg_()
    model.start("second")
    (second,) = set(layers_in(cache)) - {first}
    shutil.copy(first, second)
    assert model.is_right(key="second")


def test_a_layer_with_another_sample_replaces_the_last(model, cache):
    model.start("layer\none sample")
    model.weights.weight.neg_()
    assert model.is_right(key="layer\nanother")
    assert len(layers_in(cache)) == 1


@pytest.mark.parametrize("old", [False, True])
def test_old_leftovers_go_when_others_are_written(model, cache, tmp_path, old):
    gone, later = Model(tmp_path / "gone"), Model(tmp_path / "later")
    model.start()
    (partial := layers_in(cache)[0].with_name(".stapes-0.partial")).touch()
    gone.start()
    gone.source.unlink()
    (foreign := cache / "weights" / "mine").mkdir()
    (foreign / "source").symlink_to(gone.source)
    for path in [partial, *foreign.parent.iterdir()] if old else []:
        os.utime(path, (0, 0))
    later.start(), model.start()
    assert len(layers_in(cache)) == (2 if old else 3)
    assert partial.exists() != old
    assert foreign.exists()
    assert model.reads == 1


def test_only_the_owner_can_read_the_layers(model, cache):
    model.start()
    assert (cache / "weights").stat().st_mode & 0o077 == 0


def test_a_cache_that_cannot_be_written_is_said_once_and_is_no_error(model, cache, caplog):
    cache.write_text("a file, where a folder should be")
    ops = make_backend(INT8, sources=[FileState.of(model.source)])
    with caplog.at_level(logging.INFO):
        assert torch.equal(ops.linear(model.load, "first")(X), ops.linear(model.load, "second")(X))
    assert caplog.text.count("cannot be cached") == 1


@pytest.mark.parametrize("reason", ["0", "False", "full disk", "no key", "not int8"])
def test_when_nothing_is_kept(model, cache, monkeypatch, reason):
    if reason in ("0", "False"):
        monkeypatch.setenv("STAPES_CACHE_WEIGHTS", reason)
    if reason == "full disk":
        monkeypatch.setattr(weight_cache, "_DISK_RESERVE_BYTES", 1 << 60)
    model.start("" if reason == "no key" else "layer", Precision() if reason == "not int8" else INT8)
    assert not layers_in(cache)


def bytes_in(cache):
    return sum(path.stat().st_size for path in layers_in(cache))


def age(cache, hours=1):
    for folder in (cache / "weights").iterdir():
        os.utime(folder, (0, folder.stat().st_mtime - 3600 * hours))


def limit_to(layers, cache, monkeypatch):
    """Room for so many layers like those that are there."""
    limit = int((layers + 0.5) * layers_in(cache)[0].stat().st_size)
    monkeypatch.setenv("STAPES_CACHE_WEIGHTS_SIZE", str(limit))
    return limit


def test_the_checkpoint_used_least_recently_goes_first(model, cache, tmp_path, monkeypatch):
    second, third = Model(tmp_path / "second"), Model(tmp_path / "third")
    model.start()
    limit = limit_to(2, cache, monkeypatch)
    age(cache)
    running = second.start()
    wanted = running(X)
    for each in (model, third):
        age(cache)
        each.start()
    assert bytes_in(cache) <= limit
    assert torch.equal(running(X), wanted)
    assert model.is_right() and third.is_right() and second.is_right()
    assert (model.reads, second.reads, third.reads) == (1, 2, 1)


def test_the_cache_has_a_size_by_default_and_spares_what_is_not_its_own(model, cache):
    model.start()
    for name in ("0" * 24, "mine"):
        (cache / "weights" / name).mkdir()
        with (cache / "weights" / name / "large.safetensors").open("wb") as file:
            file.truncate(17 << 30)  # It is all a hole, and takes no room.
    age(cache)
    model.start()
    assert [path.parent.name for path in cache.glob("weights/*/large.*")] == ["mine"]
    assert model.reads == 1


@pytest.mark.parametrize("written_before", ["a", "abcde"])
def test_a_model_larger_than_the_cache_keeps_what_fits(model, cache, monkeypatch, written_before):
    def start(keys):
        ops = make_backend(INT8, sources=[FileState.of(model.source)])
        return [ops.linear(model.load, key)(X) for key in keys]

    wanted, *_ = start(written_before)
    limit = limit_to(2, cache, monkeypatch)
    for _ in range(2):
        model.reads = 0
        assert all(torch.equal(output, wanted) for output in start("abcde"))
        assert bytes_in(cache) <= limit
    assert (len(layers_in(cache)), model.reads) == (2, 3)


def test_starts_at_the_same_time_share_the_cache_and_spare_each_other(model, cache, tmp_path, monkeypatch):
    model.start("a")
    limit = limit_to(4, cache, monkeypatch)
    models = [model, Model(tmp_path / "other")]
    starts = [make_backend(INT8, sources=[FileState.of(each.source)]) for each in models]
    for key in "abcd":
        for each, ops in zip(models, starts, strict=True):
            ops.linear(each.load, key)
            age(cache, hours=-1)  # The file system's clock is too coarse to tell these steps apart.
            assert bytes_in(cache) <= limit
    assert sorted(Counter(path.parent for path in layers_in(cache)).values()) == [2, 2]


def test_a_size_that_cannot_be_read_is_refused(model, monkeypatch):
    monkeypatch.setenv("STAPES_CACHE_WEIGHTS_SIZE", "lots")
    with pytest.raises(StartupError, match="STAPES_CACHE_WEIGHTS_SIZE must be a size such as"):
        model.start()


def test_a_damaged_file_goes_even_if_it_cannot_be_written_again(model, cache, monkeypatch):
    model.start()
    (path,) = layers_in(cache)
    path.write_bytes(path.read_bytes()[:-1])
    monkeypatch.setattr(weight_cache, "_DISK_RESERVE_BYTES", 1 << 60)
    assert model.is_right()
    assert not layers_in(cache)


def test_one_checkpoints_layers_can_be_discarded(model, cache, tmp_path):
    refused = Model(tmp_path / "refused")
    model.start(), refused.start()
    discard_cached_weights([FileState.of(refused.source)])
    assert len(layers_in(cache)) == 1
    assert model.is_right()
    assert model.reads == 1

"""The engine around the kernels: inputs, threads, the cache and refusals."""

import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import bitmill
from bitmill import BitmillError, cpu, golden
from bitmill.cpu import lowering
from bitmill.cpu.codegen import memory
from bitmill.cpu.runtime import native
from bitmill.model import Add, Input, Layer, Output, Select, signed
from support import classifiers, kernel_cases


@pytest.fixture(scope="module")
def network():
    builder = kernel_cases.CASES["bireal"]()
    model = builder.model()
    x = builder.values(model.input.encoding, (67, *model.input.shape)).astype(np.float32)
    return model, x, golden.Engine(model)(x)


def test_any_array_gives_what_its_clean_copy_does(network):
    model, x, expected = network
    engine = cpu.Engine(model)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in np.asfortranarray(x), x.astype(np.float64), x.astype(">f4"), unaligned:
        np.testing.assert_array_equal(engine(given), expected)
    np.testing.assert_array_equal(engine(x[::-2]), expected[::-2])
    np.testing.assert_array_equal(engine(x[5]), expected[5:6])
    read_only = np.frombuffer(x[5].tobytes(), np.float32).reshape(x[5:6].shape)
    np.testing.assert_array_equal(engine(read_only), expected[5:6])


def test_pixels_go_through_the_preprocessing():
    pixels = np.random.default_rng(0).integers(256, size=(3, 4, 6, 3), dtype=np.uint8)
    scores = cpu.Engine(classifiers.channel_sums())(pixels)
    np.testing.assert_array_equal(scores, pixels.sum(axis=(1, 2)))


@pytest.mark.parametrize("name", ["bireal", "dense", "uneven-features", "channels-last", "deep"])
def test_a_value_that_is_not_finite_is_refused_wherever_it_is(name):
    builder = kernel_cases.CASES[name]()
    engine, clean = cpu.Engine(builder.model(), threads=2), np.concatenate([builder.x] * 7)
    for place, value in (0, np.nan), (-1, np.inf), (clean.size // 2, -np.inf):
        x = clean.copy()
        x.flat[place] = value
        with pytest.raises(BitmillError, match="NaN"):
            engine(x)
    assert np.isfinite(engine(clean)).all()


def test_mistakes_are_named(network):
    model, x, _ = network
    engine = cpu.Engine(model)
    with pytest.raises(BitmillError, match="shape"):
        engine(x[:, :, 1:])
    with pytest.raises(BitmillError, match="empty"):
        engine(x[:0])
    with pytest.raises(BitmillError, match="shape"):
        engine.compute(engine.quantize(x)[:, :2], ["layer0"])
    with pytest.raises(BitmillError, match="no layer 'other'"):
        engine.compute(engine.quantize(x), ["other"])
    with pytest.raises(BitmillError, match="threads"):
        cpu.Engine(model, threads=0)
    with pytest.raises(BitmillError, match=r"'sse9'.*portable"):
        cpu.Engine(model, instruction_set="sse9")


def test_a_model_past_the_memory_limit_is_refused(tmp_path):
    shape = (1, 16384, 16384)
    model = bitmill.Model(
        input=Input(source_shape=shape, shape=shape, encoding=signed(8), multiplier=[1]),
        layers=[Layer(name="twice", source="input", add=Add(other="input"))],
        outputs=[Output(layer="twice", scale=[1], bias=[0], source_shape=shape)],
    )
    with pytest.raises(BitmillError, match="2 GiB"):
        cpu.export(model, "armv7-linux", tmp_path / "net.o")


def test_a_batch_is_shared_among_threads(network, monkeypatch):
    model, x, expected = network
    run, seen, both = native.Executable.run, set(), threading.Barrier(2, timeout=60)

    def meet_then_run(*arguments):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            both.wait()
        return run(*arguments)

    monkeypatch.setattr(native.Executable, "run", meet_then_run)
    with cpu.Engine(model, threads=2) as engine:
        np.testing.assert_array_equal(engine(x), expected)
    assert len(seen) == 2
    assert not any(thread.name.startswith("bitmill-cpu") for thread in threading.enumerate())


def test_many_threads_call_one_engine(network):
    model, x, expected = network
    with cpu.Engine(model, threads=3) as engine, ThreadPoolExecutor(6) as pool:
        for start, y in enumerate(pool.map(lambda start: engine(x[start:]), range(len(x)))):
            np.testing.assert_array_equal(y, expected[start:])


def test_code_is_cached_and_a_damaged_entry_is_made_again(network, empty_cache, monkeypatch):
    model, x, expected = network
    compile_module, compiled = native.compile_module, []
    monkeypatch.setattr(
        native, "compile_module", lambda *a: compiled.append(1) or compile_module(*a)
    )
    for damage, total in (False, 1), (True, 1), (False, 2), (False, 2):
        np.testing.assert_array_equal(cpu.Engine(model)(x[:1]), expected[:1])
        assert len(compiled) == total
        (entry,) = empty_cache.glob("?" * 64)
        if damage:
            entry.write_bytes(entry.read_bytes()[:-100])


def test_cached_code_serves_only_the_module_and_compiler_that_made_it(empty_cache, monkeypatch):
    def check(name):
        model, x = kernel_cases.case(name)
        np.testing.assert_equal(cpu.Engine(model)(x[:1]), golden.Engine(model)(x[:1]))
        return set(empty_cache.glob("?" * 64))

    (first,) = check("ties")
    (second,) = check("tiny-floats") - {first}
    second.write_bytes(first.read_bytes())
    assert len(check("tiny-floats")) == 2
    monkeypatch.setattr(native, "_compiler", lambda: "a later release")
    assert len(check("ties")) == 3


@pytest.mark.parametrize("dotprod", [False, True])
def test_dot_products_are_found_on_an_arm_processor_that_has_them(dotprod, monkeypatch):
    features = native._multiarray_umath.__cpu_features__
    assert {"NEON", "ASIMDDP"} <= set(features)
    monkeypatch.setitem(features, "NEON", True)
    monkeypatch.setitem(features, "ASIMDDP", dotprod)
    monkeypatch.setattr(native.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    assert cpu.supported.__wrapped__() == ("neon-dotprod",) * dotprod + ("neon", "portable")


def test_it_runs_without_a_cache(network, tmp_path, monkeypatch):
    model, x, expected = network
    (tmp_path / "file").touch()
    monkeypatch.setenv("BITMILL_CACHE", str(tmp_path / "file"))
    np.testing.assert_array_equal(cpu.Engine(model)(x[:1]), expected[:1])


def test_elementwise_layers_are_fused(network):
    model = network[0]
    kernels = lowering.generate(model, native.instruction_set(None), model.outputs).kernels
    gathering = [layer.name for layer in model.layers if layer.gather]
    assert [name for name in kernels[1:] if "(" not in name] == gathering
    assert len(gathering) < len(model.layers)


def test_aligned_concatenations_and_slices_are_not_copied():
    model, _ = kernel_cases.case("addressed")
    kernels = lowering.generate(model, native.instruction_set(None), model.outputs).kernels
    moves = {layer.name for layer in model.layers if isinstance(layer.gather, Select)}
    assert len(moves) == 3
    assert not moves & set(kernels)


@pytest.mark.parametrize("helper", ["prompt", "absent", "refused"])
def test_one_large_sample_is_shared_among_threads(helper, monkeypatch):
    model = kernel_cases.chain((64, 60, 60), signed(8), (64, (3, 3), signed(8), None, {})).model()
    x = np.random.default_rng(0).integers(-128, 128, (1, 64, 60, 60)).astype(np.float32)
    asked, submit = [], ThreadPoolExecutor.submit

    def record(pool, task):
        asked.append(task)
        if helper == "refused":
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        return submit(pool, task) if helper == "prompt" else Future()

    monkeypatch.setattr(ThreadPoolExecutor, "submit", record)
    with cpu.Engine(model, threads=3) as engine:
        np.testing.assert_array_equal(engine(x), golden.Engine(model)(x))
        assert len(asked) == (1 if helper == "refused" else 2)
        x[0, -1, -1, -1] = np.nan
        with pytest.raises(BitmillError, match="NaN"):
            engine(x)


def test_one_small_sample_starts_no_thread():
    with cpu.Engine(bitmill.load("pretrained:lenet5-tbn"), threads=8) as engine:
        engine(np.zeros((28, 28), np.uint8))
        assert not any(thread.name.startswith("bitmill-cpu") for thread in threading.enumerate())


def test_the_arena_is_reused_only_after_a_buffers_last_use():
    a, b, c = (memory.Buffer(640) for _ in range(3))
    offsets, size = memory.place([[a], [a, b], [b, c], [c]])
    assert offsets[a] == offsets[c] != offsets[b]
    assert size == 1280


def test_running_imports_neither_torch_nor_amaranth():
    script = (
        "import sys, bitmill, numpy;"
        "bitmill.cpu.Engine(bitmill.load('pretrained:lenet5-tbn'))(numpy.zeros((28, 28), 'u1'));"
        "sys.exit(bool({'torch', 'amaranth'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

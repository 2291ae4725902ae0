"""Two cores in a simulated LiteX SoC, driven by one C program that has no floating point."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from litex.soc.integration.soc import SoCRegion

import bitmill_hw
from bitmill import BitmillError, golden
from bitmill.model import Preprocessing
from bitmill_hw import Budget
from bitmill_hw.budget import external_memory
from bitmill_hw.frame import Memory
from bitmill_hw.litex import add_accelerator
from support import designs, litex_soc
from support.soc import lint

FIRMWARE = Path(__file__).with_name("two_cores.c")
COUNT = 3


@pytest.fixture(scope="module")
def cores(tmp_path_factory):
    """A folder with both designs and their headers, and the words that golden gives for each."""
    folder, lines, answers = tmp_path_factory.mktemp("soc"), [f"#define COUNT {COUNT}"], {}
    spills = Budget(backing=external_memory(), needs_backing=True, memory_kib=4)
    kinds = {"eye": ((3, 7, 6), Budget(bus_bits=32)), "ear": ((1, 16, 12), spills)}
    for name, (shape, budget) in kinds.items():
        model = designs.chain(shape=shape)[0].replace(preprocessing=Preprocessing(pixel_scale=0.06))
        bitmill_hw.generate(folder / name, [model], "1x4x16", budget, name=name)
        program, _ = bitmill_hw.compile_to(model, folder / name, folder)
        written = {memory for x, _ in program.issued for memory, *_ in x.writes}
        assert (Memory.BACKING in written) == (name == "ear")
        pixels = np.random.default_rng(1).integers(256, size=(COUNT, *shape[1:], shape[0]))
        table = ", ".join(map(str, pixels.ravel()))
        lines.append(f"static const uint8_t {name}_pixels[] = {{{table}}};")
        engine, pixels = golden.Engine(model), pixels.astype(np.uint8)
        values = engine.trace(pixels)[model.outputs[0].layer].reshape(COUNT, -1)
        assert len(np.unique(values, axis=0)) == COUNT
        answers[name] = np.c_[values, engine(pixels).reshape(COUNT, -1).argmax(1)]
    (folder / "pixels.h").write_text("\n".join(lines))
    return folder, answers


def assert_runs(soc, cores):
    folder, answers = cores
    add_accelerator(soc, folder / "eye")
    add_accelerator(soc, folder / "ear")
    eye, ear = answers.values()
    expected = [0] * 5 + [*eye.ravel(), *ear.ravel()] + [0] * 4 + [*ear[-1]]
    assert litex_soc.run(soc, FIRMWARE, folder) == expected


def test_two_cores_share_a_soc_and_two_headers_a_program(cores):
    assert_runs(litex_soc.Soc(litex_soc.Ddr3), cores)


def test_a_named_core_with_external_memory_draws_no_warning(cores):
    assert lint(cores[0] / "ear" / "ear_accelerator.v") == ""


def test_mistakes_are_named(cores):
    folder, soc = cores[0], litex_soc.Soc()
    with pytest.raises(BitmillError, match="Call add_sdram first"):
        add_accelerator(soc, folder / "ear")
    with pytest.raises(BitmillError, match="has no external memory"):
        add_accelerator(soc, folder / "eye", memory_bytes=4096)
    add_accelerator(soc, folder / "eye")
    with pytest.raises(BitmillError, match="already has a part named 'eye'"):
        add_accelerator(soc, folder / "eye")


def test_the_cores_memory_is_taken_from_the_processor(cores, tmp_path):
    folder, soc = cores[0], litex_soc.Soc(litex_soc.Sdr)
    ram = soc.bus.regions["main_ram"]
    size, top = ram.size, ram.origin + ram.size
    soc.bus.add_region("screen", SoCRegion(top - 16384, 4096, linker=True))
    for wanted, cause in (size, "main_ram has"), (0, "above 0"), (16000, "the region 'screen'"):
        with pytest.raises(BitmillError, match=cause):
            add_accelerator(soc, folder / "ear", wanted)
    add_accelerator(soc, folder / "ear", 100)
    assert (ram.size, soc.constants["EAR_DRAM_BASE"]) == (size - 4096, top - 4096)
    assert soc.constants["EAR_DRAM_SIZE"] == 4096
    soc.constants["EAR_DRAM_SIZE"] = 64  # this small model may fit in the one page
    check = [*litex_soc.compiler(soc, tmp_path), f"-I{folder}", "-fsyntax-only", FIRMWARE]
    errors = subprocess.run(check, capture_output=True, text=True).stderr
    assert "as memory_bytes" in errors and "no core named eye" in errors

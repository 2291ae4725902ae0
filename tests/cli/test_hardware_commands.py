"""`generate` for the generic board, `compile`, `simulate`, `--on sim` and `inspect --design`."""

import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bitmill
import bitmill_hw
from bitmill.model import Layer
from bitmill_hw import registers
from bitmill_hw.design import DESIGN_FILE, VERILOG_FILE, Design
from bitmill_hw.driver import Device
from bitmill_hw.registers import Register
from support import boards, designs, faults, random_models
from support.designs import chain


def test_generate_sizes_one_design_for_two_models(command, home, tmp_path):
    models = "--for", home / "net.bml", "--for", home / "sums.bml"
    arguments = "generate", *models, "--array", designs.LEAN_ARRAY, "-o", tmp_path, "--json"
    report = json.loads(command(*arguments).out)
    assert Design.load(tmp_path) == designs.lean()
    assert (report["array"], len(report["modelled_cycles_per_frame"])) == ("2x8x16", 2)
    assert "module bitmill_accelerator(" in Path(report["verilog"]).read_text()
    again = command(*arguments)
    assert (again.code, again.out) == (2, "")
    assert "--force" in again.err
    assert command(*arguments, "--force").code == 0


@pytest.mark.parametrize(
    ("array", "cause"),
    [("4x4", "ROWSxCOLUMNSxLANES"), ("1x8x15", "even"), ("1x300x16", "columns"),
     ("0x8x16", "rows"), ("1x8x4096", "lanes")],
)  # fmt: skip
def test_generate_refuses_an_impossible_array(command, tmp_path, array, cause):
    result = command("generate", "--array", array, "-o", tmp_path / "design")
    assert result.code == 2
    assert cause in result.err
    assert not any(tmp_path.iterdir())


def test_compiled_files_load_a_device(command, target, tmp_path):
    assert command("compile", *target, "-o", tmp_path).code == 0
    model, x = chain()
    program = bitmill_hw.compile_model(model, designs.lean())
    with designs.running(designs.lean()) as simulator:
        device = Device(designs.lean(), simulator)
        for name in "weights", "thresholds", "program":
            stream = (tmp_path / f"{name}.bin").read_bytes()
            words = (tmp_path / f"{name}.hex").read_text().split()
            assert b"".join(int(word, 16).to_bytes(8, "little") for word in words) == stream
            simulator.exchange(registers.command("obey"), stream, 0, len(stream))
        simulator.write(Register.MODEL, program.tag)  # so the driver loads nothing itself
        designs.assert_outputs(device, program, model, x)
    assert command("compile", *target, "-o", tmp_path).code == 2


def test_simulate_prints_each_layer_and_inspect_predicts_it(command, home, target):
    table = command("simulate", *target, "--inputs", home / "x.npy")
    assert table.code == 0
    assert re.search(r"layer1 +conv 3×3 +19×3×3 +1 +[\d,]+ +\d+% +bit array +yes", table.out)
    assert "Every layer is bit-exact on 5 samples" in table.out

    simulated = json.loads(command("simulate", *target, "--samples", 40, "--json").out)
    modelled = json.loads(command("inspect", *target, "--json").out)["modelled"]
    assert simulated["bit_exact"] is True
    for key in "cycles_per_frame", "latency_cycles":
        assert modelled[key] == pytest.approx(simulated[key], rel=0.05)
    for ours, theirs in zip(modelled["layers"], simulated["layers"], strict=True):
        assert ours["name"] == theirs["name"]
        assert ours["cycles"] == pytest.approx(theirs["cycles"], rel=0.05)
    row = rf"layer0 +conv 3×3 +{modelled['layers'][0]['cycles']} +\d+% +byte array"
    assert re.search(row, command("inspect", *target).out)


def test_simulate_sizes_a_design_itself(command, home):
    result = command("simulate", home / "sums.bml", "--json")
    assert json.loads(result.out)["bit_exact"] is True


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def test_the_page_charts_the_layers_and_keeps_names_as_text(command, target, tmp_path):
    model, name = chain()[0], '<script>"é" & </table>'
    layers = [Layer(**dict(layer) | {"name": name}) for layer in model.layers[-1:]]
    outputs = [output.model_copy(update={"layer": name}) for output in model.outputs]
    path = tmp_path / "<b>net.bml"
    model.replace(layers=[*model.layers[:-1], *layers], outputs=outputs).save(path)
    arguments = "simulate", path, *target[1:], "--report", tmp_path / "page.html", "--json"
    cycles = [layer["cycles"] for layer in json.loads(command(*arguments).out)["layers"]]

    page = Page(tmp_path / "page.html")
    assert page.texts.count(name) == 2
    assert str(path) in page.texts
    assert not page.values("src") + page.values("href")
    assert "script" not in dict(page.tags)
    bars = [float(x["width"][:-1]) for _, x in page.tags if x.get("class") == "cycles"]
    assert bars == pytest.approx([100 * count / max(cycles) for count in cycles], abs=0.01)
    assert {"Memory map", "weight", "code", "value"} <= set(page.texts)
    assert command(*arguments).code == 2


def test_a_mismatch_exits_1_and_is_pictured(command, target, tmp_path, monkeypatch):
    faults.flip_weight_bit(monkeypatch, "layer1", column=4)
    options = "--samples", 40, "--report", tmp_path / "page.html", "--json"
    result = command("simulate", *target, *options)
    assert result.code == 1
    assert json.loads(result.out)["bit_exact"] is False
    y, x = re.search(r"layer 'layer1' differs .* channel 4, y (\d), x (\d)", result.err).groups()
    (source,) = Page(tmp_path / "page.html").values("src")
    png = base64.b64decode(source.removeprefix("data:image/png;base64,"))
    black = ~np.array(Image.open(io.BytesIO(png)).convert("RGB")).any(axis=2)
    assert np.argwhere(black).tolist() == [[int(y), 4 * (3 + 1) + int(x)]]


def test_a_hang_exits_1(command, target, monkeypatch):
    faults.hang(monkeypatch, "layer2")
    result = command("simulate", *target)
    assert (result.code, result.err) == (1, "error: the accelerator timed out in layer 'layer2'.\n")


def test_an_unknown_layer_lists_the_layers(command, target):
    result = command("simulate", *target, "--layer", "conv")
    assert result.code == 2
    assert "no layer 'conv'. Its layers are: layer0, layer1" in result.err


def test_run_and_eval_on_sim_agree_with_golden(command, home, target, tmp_path):
    model, x = chain()
    expected = bitmill.golden.Engine(model)(x)
    command("run", *target, home / "x.npy", "--on", "sim", "-o", tmp_path / "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)

    labels = expected.reshape(5, -1).argmax(axis=1)
    labels[0] = (labels[0] + 1) % 5
    np.savez(tmp_path / "set.npz", x_train=x, y_train=np.arange(5), x_test=x, y_test=labels)
    result = command("eval", *target, "--data", tmp_path / "set.npz", "--on", "sim", "--json")
    assert json.loads(result.out)["accuracy"] == 0.8


@pytest.mark.parametrize("verb", ["simulate", "inspect", "compile"])
def test_a_model_that_does_not_fit_is_told_the_way_out(command, target, tmp_path, verb):
    builder = random_models.Builder(0, (1, 3, 3), bitmill.model.unsigned(4))
    builder.layer(builder.conv(2, (2, 2), bitmill.model.BIPOLAR), quantize=bitmill.model.BIPOLAR)
    builder.layer(builder.conv(2, (1, 1), bitmill.model.BIPOLAR), affine=bitmill.model.signed(4))
    builder.model().save(tmp_path / "other.bml")
    output = ("-o", tmp_path / "streams") * (verb == "compile")
    result = command(verb, tmp_path / "other.bml", *target[1:], *output)
    assert (result.code, result.out) == (2, "")
    assert "layer 'layer1' needs sums that saturate" in result.err
    assert target[2].name in result.err
    assert "bitmill generate --for" in result.err


def edit(name, change):
    def damage(folder):
        (folder / name).write_bytes(change((folder / name).read_bytes()))

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "not a design folder"),
        (edit(DESIGN_FILE, lambda text: text[:90]), "not a design description"),
        (edit(DESIGN_FILE, lambda text: b"[1]"), "not a design description"),
        (edit(DESIGN_FILE, lambda text: b"[" * 100_000), "not a design description"),
        (edit(DESIGN_FILE, lambda text: text.replace(b'"rows": 2', b'"rows": 3')), "was edited"),
        (edit(DESIGN_FILE, lambda text: text.replace(b'"rows": 2', b'"rows": 0')), "array.rows"),
        (edit(DESIGN_FILE, lambda text: text.replace(b'"version": ', b'"version": 9')),
         "version 9"),
        (lambda folder: (folder / VERILOG_FILE).unlink(), "is missing"),
        (edit(VERILOG_FILE, lambda text: re.sub(rb"design \w{8}", b"design 00000000", text)),
         "another design"),
        (edit(VERILOG_FILE, lambda text: text[: len(text) // 2]), VERILOG_FILE),
    ],
)  # fmt: skip
def test_a_damaged_design_is_refused(command, target, tmp_path, damage, cause):
    damage(shutil.copytree(target[2], tmp_path / "design"))
    result = command("simulate", target[0], "--design", tmp_path / "design")
    assert (result.code, result.out) == (2, "")
    assert cause in result.err


def test_a_design_with_other_instructions_is_carried_over(command, target, tmp_path):
    old, new = shutil.copytree(target[2], tmp_path / "old"), tmp_path / "new"
    edit(VERILOG_FILE, lambda text: re.sub(rb"instructions \w{8}", b"instructions 00000000", text))(
        old
    )
    for arguments in ["simulate"], ["compile", "-o", tmp_path]:
        result = command(*arguments, target[0], "--design", old)
        assert result.code == 2
        assert f"bitmill generate --from {old} -o NEW" in result.err
    assert command("generate", "--from", old, "-o", new).code == 0
    assert (new / VERILOG_FILE).read_bytes() == (target[2] / VERILOG_FILE).read_bytes()


def test_a_design_saved_on_windows_is_the_same_design(target, tmp_path):
    text = (target[2] / DESIGN_FILE).read_text().replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        (tmp_path / DESIGN_FILE).write_bytes(text.encode(encoding))
        assert Design.load(tmp_path) == designs.lean()


def test_simulate_runs_the_verilog_in_the_folder(command, target, tmp_path, monkeypatch):
    """So a user's edit is simulated. This build also has a space in its temporary folder."""
    monkeypatch.setattr("tempfile.tempdir", str(target[0].parent))
    wrong = edit(VERILOG_FILE, lambda text: text.replace(b"<= words[", b"<= ~words[", 1))
    wrong(shutil.copytree(target[2], tmp_path / "design"))
    assert command("simulate", target[0], "--design", tmp_path / "design").code == 1


def test_no_name_reaches_verilog_tcl_or_c_as_code(command, tmp_path):
    name = '*/ [exec rm x] $y `define "z\\\n#error'
    plain = boards.colours()
    layers = [Layer(**dict(plain.layers[0]) | {"name": name})]
    outputs = [plain.outputs[0].model_copy(update={"layer": name})]
    plain.replace(layers=layers, outputs=outputs, classes=[name] * 3).save(tmp_path / "net.bml")
    design = tmp_path / "design"
    options = "--board", "arty-a7-35", "--array", "1x2x16", "--for", tmp_path / "net.bml"
    assert command("generate", *options, "-o", design).code == 0
    assert not [path for path in design.iterdir() if b"exec rm" in path.read_bytes()]
    command("compile", tmp_path / "net.bml", "--design", design, "-o", tmp_path)
    command("export", tmp_path / "net.bml", "--to", "aarch64-linux", "-o", tmp_path / "net.o")
    literal = r'"\052\057 \133exec rm x\135 \044y \140define \042z\134\012\043error"'
    for header in "bitmill_model.h", "net.h":
        text = (tmp_path / header).read_text()
        assert text.count("exec rm") == text.count(literal) == 3

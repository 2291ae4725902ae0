"""Stand-alone designs from `generate` to their pins, in Verilator."""

import json
import shutil

import numpy as np
import pytest

import bitmill_boards
import bitmill_sim
from bitmill import BitmillError, golden
from bitmill.model import Input
from bitmill_boards.standalone.answers import Answer, Expectation
from bitmill_boards.standalone.edges import Edges
from bitmill_hw.budget import Budget, external_memory
from bitmill_sim.standalone import module
from support import boards
from support.classifiers import pixels, save_image
from support.soc import lint
from support.standalone import ARRAY, classifier

PERCEPTRON = classifier(0, (3, 4, 6), (72, 1, 1))
"""It reads its pixels colour by colour, and a host would give it two samples at once."""


def golden_answers(model, images):
    engine = golden.Engine(model)
    values = engine.trace(images)[model.outputs[0].layer].reshape(len(images), -1).tolist()
    return list(map(Answer, map(tuple, values), engine(images).argmax(1).tolist()))


def shrunk(target, frames):
    camera = target.standalone.camera
    return camera.shrink(camera.encode(frames), target.standalone.format.shape)


def scenes(count):
    return pixels(count, 5, 8, 3).repeat(6, axis=1).repeat(5, axis=2)


@pytest.fixture(scope="module")
def generic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generic")
    PERCEPTRON.save(folder / "net.bml")
    budget = Budget(backing=external_memory(), needs_backing=True)
    return bitmill_boards.generate_standalone(
        folder / "eye", budget, PERCEPTRON, "2x2x16", camera="64x48:rgb565", name="eye"
    )


def test_simulate_checks_the_module_with_no_host(command, generic, tmp_path):
    np.save(tmp_path / "x.npy", x := pixels(9, 4, 6, 3))
    where = generic.folder.parent / "net.bml", "--design", generic.folder, "--json"
    report = json.loads(
        command("simulate", *where, "--inputs", tmp_path / "x.npy", "--stalls", 0.3).out
    )
    assert report["bit_exact"] and report["samples"] == 9
    assert report["classes"] == golden.Engine(PERCEPTRON)(x).argmax(1).tolist()
    assert len(set(report["classes"])) > 1
    with pytest.raises(BitmillError, match="not what the model makes"):
        Edges(PERCEPTRON).pixels(np.full((1, 3, 4, 6), 0.123, np.float32))


def test_a_memory_that_refuses_raises_the_error_pin(generic):
    script = [module.marked(pixels(4, 6, 3)), module.AWAIT_IDLE]
    trace = module.play(generic, b"", script, memory_bytes=64)
    assert trace.cycles["error"] and not trace.cycles["loaded"] and not trace.answers


def test_the_verilog_has_its_name_and_passes_the_lint(generic):
    folder = generic.folder
    assert not [path.name for path in folder.iterdir() if "bitmill" in path.name]
    assert not [path.name for path in folder.glob("*.v") if "bitmill_" in path.read_text()]
    assert lint(folder / "eye_standalone.v", folder / "eye_accelerator.v") == ""
    assert lint(folder / "eye_camera.v") == ""


def test_wrong_answers_are_found():
    model, images = classifier(), pixels(1, 4, 6, 3)
    expected, (right,) = Expectation(model, images), golden_answers(model, images)
    assert expected.problem(0, right) is None
    assert "of class" in expected.problem(0, Answer(right.values, (right.best + 1) % 5))
    assert "at value 4" in expected.problem(0, Answer((*right.values[:4], 99), right.best))
    assert "4 values" in expected.problem(0, Answer(right.values[:4], right.best))


@pytest.mark.parametrize(("seed", "free_running"), [(0, False), (1, True)])
def test_a_board_classifies_a_camera_from_power_up_with_any_weights(
    with_camera, seed, free_running
):
    model, frames = classifier(seed), scenes(7)
    flash, expected = (
        with_camera.image_of(model),
        golden_answers(model, shrunk(with_camera, frames)),
    )
    watched = bitmill_sim.power_up(
        with_camera.folder, frames, flash=flash, free_running=free_running, pixel_mhz=29
    )
    seen = [expected.index(x) for x in dict.fromkeys(said.answer for said in watched.answers)]
    assert seen == sorted(seen) and (3 <= len(seen) < 7 if free_running else len(seen) == 7)
    for _, answer, leds in watched.answers:
        assert leds == (False, False, *(bool(answer.best >> k & 1) for k in range(5)))


def test_a_damaged_or_missing_model_lights_the_error_led(with_camera, with_uart):
    image = with_camera.read_image()
    flipped = image[:-9] + bytes([image[-9] ^ 1]) + image[-8:]
    for flash in b"", image[:-1], flipped, with_uart.read_image():
        watched = bitmill_sim.power_up(with_camera.folder, scenes(2), flash=flash)
        assert not watched.answers and watched.leds[0]


def test_too_fast_a_camera_lights_the_second_led(with_camera):
    watched = bitmill_sim.power_up(with_camera.folder, scenes(2), pixel_mhz=45)
    assert not watched.answers and watched.leds[:2] == (False, True)


def test_virtual_board_shows_images_to_a_board_without_a_camera(command, with_uart, tmp_path):
    for index, image in enumerate(images := pixels(3, 4, 6, 3)):
        save_image(tmp_path / f"{index}.png", image)
    said = json.loads(
        command("virtual-board", with_uart.folder, "--inputs", tmp_path, "--json").out
    )
    answers = [Answer(tuple(x["values"]), x["best"]) for x in said["answers"]]
    assert answers == golden_answers(classifier(), images)
    watched = bitmill_sim.power_up(with_uart.folder, images, stuck_bits=4)
    assert not watched.answers and watched.leds[0]
    absent = command("virtual-board", with_uart.folder, "--inputs", tmp_path / "photos")
    assert "does not exist" in absent.err
    assert "serves no host" in command("virtual-board", with_uart.folder).err


def test_a_quantizer_that_differs_from_place_to_place_gets_a_table_for_each():
    edge = Input(**dict(PERCEPTRON.input) | {"multiplier": np.linspace(0.5, 2, 72)})
    model, x = PERCEPTRON.replace(input=edge), pixels(1, 4, 6, 3)
    codes = golden.Engine(model).quantize(x).reshape(3, 24).T.ravel() - edge.encoding.low
    assert np.array_equal(Edges(model).codes[np.arange(72), x.ravel()], codes)
    assert len(Edges(PERCEPTRON).codes) == 3


def test_a_design_refuses_a_model_that_it_cannot_hold(generic, with_camera):
    with pytest.raises(
        BitmillError, match=r"another model in its bitstream.\n.*--name eye --stand"
    ):
        generic.image_of(classifier(1, (3, 4, 6), (72, 1, 1)))
    with pytest.raises(BitmillError, match=r"takes 6x4x3 samples .* the model 5x4x3"):
        with_camera.image_of(classifier(0, (3, 4, 5), (3, 4, 5)))
    with pytest.raises(BitmillError, match="no link to a host"):
        bitmill_boards.Engine(classifier(), with_camera.folder)


def test_from_keeps_the_camera_and_compile_writes_the_image(command, with_camera, tmp_path):
    classifier(1).save(net := tmp_path / "net.bml")
    again = command(
        "generate", "--from", with_camera.folder, "--for", net, "-o", tmp_path / "a", "--json"
    )
    report = json.loads(again.out)
    assert (report["camera"]["crop"], report["flash_address"]) == ([40, 27, 0, 1], 1 << 20)
    command("compile", net, "--design", with_camera.folder, "-o", tmp_path / "b")
    assert (tmp_path / "b/bitmill_model.bin").read_bytes() == with_camera.image_of(classifier(1))


def test_an_edited_folder_is_refused_and_a_new_design_leaves_none_of_it(with_camera, tmp_path):
    folder = shutil.copytree(with_camera.folder, tmp_path / "mon désign")
    stored = folder / "standalone.json"
    stored.write_text(stored.read_text().replace("1048576", "2097152"))
    with pytest.raises(BitmillError, match=r"was edited.*--standalone --camera=40x30:rgb565"):
        bitmill_boards.BoardDesign.load(folder)
    assert boards.generate(tmp_path, force=True).standalone is None
    assert not [*folder.glob("*standalone*"), *folder.glob("*.bin")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--standalone", "give --for MODEL, once"),
        ("--for NET --camera 64x48:grey", "--camera needs --standalone"),
        ("--for NET --standalone --crop 8x8+0+0", "Give --camera too"),
        ("--for FLOATS --standalone", "does not say how those become"),
        ("--for NET --standalone --board icebreaker --link uart", "--standalone has none"),
        ("--for NET --standalone --board pynq-z2", "has no UART"),
        ("--for NET --standalone --board ulx3s-85f --camera 64x48:grey", "no pins for a camera"),
        ("--for NET --standalone --board tang-nano-9k --model-in flash", "--model-in bitstream"),
        ("--for pretrained:lenet5-tbn --standalone --board icebreaker --model-in bitstream",
         "Try --model-in flash"),
        ("--for NET --standalone --luts 100", "what surrounds the core"),
    ],
)  # fmt: skip
def test_refusals(command, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    classifier().save("NET")
    classifier().replace(preprocessing=None).save("FLOATS")
    result = command("generate", *options.split(), "--array", ARRAY, "-o", "design")
    assert result.code == 2 and message in result.err and not (tmp_path / "design").exists()

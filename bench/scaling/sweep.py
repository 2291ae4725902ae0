"""Time and peak memory of each command and call, on a tiny input, a usual one and ten times that.

python bench/scaling/sweep.py [--wall] [--keep FOLDER] [WORD...]

It prints a Markdown table of the cases whose names hold one of the words, or of all. Times are CPU
seconds, children included, or with --wall elapsed seconds, which need a quiet machine. Each case is
a new process. It exits 1 if one grew faster than its input, or if `--help` took 0.3 s.
`build` is timed by bench/boards.py, and `demo` by bench/installs.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
BITMILL = Path(sys.executable).with_name("bitmill")
SCALES = (0, 1, 10)
HELP_SECONDS = 0.3
LENET = "pretrained:lenet5-tbn"
ARRAY = "--array 1x8x16"
BOARD = "--design ../board --port PORT"

# Name, what is usual, and the arguments. Later cases read what earlier ones wrote.
COMMANDS = [
    ("--help", "", "--help"),
    ("doctor", "", "doctor"),
    ("boards", "", "boards"),
    ("inspect, deep", "20 layers", "inspect deep.bml"),
    ("inspect, wide", "4 M weights", "inspect wide.bml"),
    ("run, deep", "20 layers", "run deep.bml one.npy"),
    ("run, wide", "4 M weights", "run wide.bml one.npy"),
    ("run, array", "10,000 digits", f"run {LENET} digits.npy -o y.npy --force --json"),
    ("run, files", "1,000 files", f"run {LENET} images"),
    ("run, photo", "4 M pixels", f"run {LENET} photo.jpg"),
    ("run, golden", "20 layers", "run deep.bml one.npy --on golden"),
    ("run, detector", "50 photos", "run ssd.bml voc/JPEGImages --draw boxes --force"),
    ("eval, array", "10,000 digits", f"eval {LENET} --data test.npz"),
    ("eval, files", "1,000 files", f"eval {LENET} --data images --split all"),
    ("eval, detector", "50 photos", "eval ssd.bml --data voc --split all"),
    ("train", "2,000 images", "train mlp --data train.npz --epochs 1 -o run --force"),
    ("export qonnx, deep", "20 layers", "export deep.bml --to qonnx -o deep.onnx --force"),
    ("export qonnx, wide", "4 M weights", "export wide.bml --to qonnx -o wide.onnx --force"),
    ("import, deep", "20 layers", "import bare_deep.onnx -o again.bml --force"),
    ("import, wide", "4 M weights", "import bare_wide.onnx -o again.bml --force"),
    (
        "import, rounded",
        "20 layers",
        "import float.onnx --calibration calibration.npy -o a.bml --force",
    ),
    ("export C, deep", "20 layers", "export deep.bml --to aarch64-linux -o net.o --force"),
    ("export C, wide", "4 M weights", "export wide.bml --to aarch64-linux -o net.o --force"),
    ("generate, search", "20 layers", "generate --for deep.bml -o found --force"),
    ("generate, deep", "20 layers", f"generate --for deep.bml {ARRAY} -o deep --force"),
    ("generate, wide", "4 M weights", f"generate --for wide.bml {ARRAY} -o wide --force"),
    (
        "generate, standalone",
        "20 layers",
        f"generate --for deep.bml {ARRAY} --standalone -o alone --force",
    ),
    ("compile, deep", "20 layers", "compile deep.bml --design deep -o streams --force"),
    ("compile, wide", "4 M weights", "compile wide.bml --design wide -o streams --force"),
    ("simulate, deep", "20 layers", "simulate deep.bml --design ../board --samples 1"),
    (
        "simulate, samples",
        "4 samples",
        "simulate ../0/deep.bml --design ../board --inputs some.npy",
    ),
    ("run on sim", "4 samples", "run ../0/deep.bml some.npy --on sim --design ../board"),
    ("deploy on a board", "20 layers", f"deploy deep.bml {BOARD}"),
    ("run on a board", "4 samples", f"run ../0/deep.bml some.npy --on board {BOARD}"),
]
CALLS = [
    ("convert_deep", "20 layers"),
    ("convert_wide", "4 M weights"),
    ("convert_samples", "500 samples"),
    ("quantize", "20 layers"),
    ("build", "1,000 classes"),
    ("load_and_save", "4 M weights"),
    ("trace", "20 layers"),
    ("matmul", "1,024 rows"),
]


def measure(command, folder):
    """CPU seconds, elapsed seconds, peak megabytes and what it printed."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+", errors="replace") as out:
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=out)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        out.seek(max(0, out.tell() - 2000))
        if status:
            sys.exit(f"{command} failed:\n{out.read()}")
        return usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 1024, out.read()


def virtual_board(home, stack):
    """The port of a board whose design holds the deepest model. Its simulator is built first."""
    options = "--board", "ulx3s-85f", *ARRAY.split(), "--clock", "25"
    measure([BITMILL, "generate", "--for", "10/deep.bml", *options, "-o", "board", "--force"], home)
    measure([BITMILL, "simulate", "0/deep.bml", "--design", "board", "--samples", "1"], home)
    command = [BITMILL, "virtual-board", "board", "--json"]
    server = stack.enter_context(subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE))
    stack.callback(server.terminate)
    return json.loads(server.stdout.readline())["port"]


def outgrows(tiny, usual, large, slack):
    """Whether what the input costs grew more than 15-fold, beyond the noise of a start."""
    return large - tiny > 15 * (max(usual - tiny, 0) + slack)


def sweep(home, words, wall, stack):
    for scale in SCALES:
        if not (home / str(scale) / "ssd.bml").exists():
            measure([sys.executable, HERE / "inputs.py", home / str(scale), str(scale)], HERE)
    cases = COMMANDS + [(name, usual, None) for name, usual in CALLS]
    port, faults = None, []
    print("| case | usual | s: tiny | usual | ×10 | MB: tiny | usual | ×10 |")
    print("|---|---|" + "--:|" * 6)
    for name, usual, arguments in cases:
        if words and not any(word in name for word in words):
            continue
        if arguments and "../board" in arguments:
            port = port or virtual_board(home, stack)
        seconds, megabytes = [], []
        for scale in SCALES if usual else SCALES[:1]:
            command = [sys.executable, HERE / "calls.py", name, str(scale)]
            if arguments:
                command = [BITMILL, *arguments.replace("PORT", port or "").split()]
            *times, peak, printed = measure(command, home / str(scale))
            seconds.append(float((times if arguments else printed.split()[-2:])[wall]))
            megabytes.append(peak)
        gap = [""] * (len(SCALES) - len(seconds))
        cells = [*(f"{x:.2f}" for x in seconds), *gap, *(f"{x:,.0f}" for x in megabytes), *gap]
        print(f"| {' | '.join([name, usual, *cells])} |", flush=True)
        if usual and (outgrows(*seconds, slack=0.1) or outgrows(*megabytes, slack=5)):
            faults.append(f"'{name}' grew faster than its input.")
        if name == "--help" and seconds[0] >= HELP_SECONDS:
            faults.append(f"--help took {seconds[0]:.2f} s.")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--wall", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the inputs, to use them again")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with ExitStack() as stack:
        home = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        faults = sweep(home.resolve(), options.words, options.wall, stack)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()

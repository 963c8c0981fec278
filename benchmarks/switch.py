"""Unedited applications under `convopt exec`: the same results, and the speed-up end to end.

pip install ultralytics onnxslim piper-tts rapidocr kokoro-onnx huggingface-hub
python benchmarks/switch.py [NAME ...]

Each application runs in two processes, plainly and switched, with its own default settings. They
take turns at the same requests, no two of which are alike. The first request only warms up.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import numpy as np
import platformdirs
from clients import CLIENTS, CONTROLS, SENTENCES

FOLDER = platformdirs.user_cache_path("convopt") / "applications"
OFFLINE = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(FOLDER)}
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
EXPORTS = {"static": {}, "dynamic": {"dynamic": True}, "nms": {"nms": True}}


def export_yolo() -> None:
    """Seeded weights, with statistics from photographs and a bias that lets some boxes through."""
    import cv2
    import torch
    from ultralytics import YOLO, settings
    from ultralytics.utils import ASSETS

    settings.update(sync=False)
    torch.manual_seed(0)
    yolo = YOLO("yolo11n.yaml")
    images = [cv2.resize(cv2.imread(str(path)), (640, 640)) for path in ASSETS.glob("*.jpg")]
    batch = torch.from_numpy(np.stack(images)[..., ::-1] / np.float32(255)).permute(0, 3, 1, 2)
    for module in yolo.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        yolo.model.train()(batch)
        for branch in yolo.model.model[-1].cv3:
            branch[-1].bias.fill_(-3.5)
    yolo.model.pt_path = str(FOLDER / "yolo.pt")  # An export is written beside this.
    for name, options in EXPORTS.items():
        shutil.move(yolo.export(format="onnx", **options), FOLDER / f"{name}.onnx")


def fetch_models() -> None:
    from huggingface_hub import hf_hub_download

    for suffix in ("", ".json"):
        shutil.copy(hf_hub_download(PIPER[0], PIPER[1] + suffix), FOLDER / f"piper.onnx{suffix}")
    shutil.copy(hf_hub_download(*KOKORO), FOLDER / "kokoro.onnx")
    style = np.random.default_rng(0).normal(0, 0.1, (1, 1, 256)).astype(np.float32)
    np.savez(FOLDER / "voices.npz", seeded=style.repeat(510, 0))


def box_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """In pixels, scores or classes. Boxes whose scores nearly tie may change places."""
    assert len(ours) == len(theirs) > 0
    return float(np.abs(ours[:, None] - theirs).max(2).min(0).max())


def wave_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def spectrum_difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The median, in decibels. Kokoro's phases turn on the last bit of a sum, so are left out."""
    frames = np.lib.stride_tricks.sliding_window_view([ours, theirs], 1024, 1)[:, ::256]
    first, second = np.abs(np.fft.rfft(frames * np.hanning(1024)))
    return float(np.median(np.abs(20 * np.log10(first / second))))


def lines_changed(ours: np.ndarray, theirs: np.ndarray) -> float:
    assert len(theirs) >= len(SENTENCES)
    return float(np.sum(ours != theirs))


# For each kind of application, how its results are compared, and the most that they may differ.
# Where there is a control, the limit is that multiple of the control's own difference.
DIFFERENCES: dict[str, tuple[Callable[[np.ndarray, np.ndarray], float], float]] = {
    "yolo": (box_difference, 0.1),
    "piper": (wave_difference, 1e-3),
    "rapidocr": (lines_changed, 0),
    "kokoro": (spectrum_difference, 1.2),
}


def measure(name: str) -> bool:
    compare, limit = DIFFERENCES[name.partition("-")[0]]
    script = Path(__file__).with_name("clients.py")
    programs = {"plain": [script, name], "switched": ["-m", "convopt", "exec", script, name]}
    if (control := f"{name}-unoptimised") in CONTROLS:
        programs["control"] = [script, control]
    seconds: dict[str, list[float]] = {side: [] for side in programs}
    worst = dict.fromkeys(programs, 0.0)
    with ExitStack() as stack:
        processes = {}
        for side, program in programs.items():
            command = [sys.executable, *program, FOLDER, FOLDER / f"{side}.npy"]
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
            processes[side] = stack.enter_context(process)
        for number in range(len(SENTENCES)):
            for side, process in processes.items():
                time.sleep(0.3)  # The other side's threads stop spinning.
                print(number, file=process.stdin, flush=True)
                seconds[side].append(float(process.stdout.readline()))
                results = (np.load(FOLDER / f"{each}.npy") for each in (side, "plain"))
                worst[side] = max(worst[side], compare(*results))
    ours, theirs = (np.array(seconds[side][1:]) for side in ("switched", "plain"))
    difference, limit = worst["switched"], limit * worst.get("control", 1)
    print(
        f"{name:14}{theirs.mean() * 1e3:8.0f}{ours.mean() * 1e3:10.0f}"
        f"{np.median(theirs / ours):10.2f}{difference:12.3g}{limit:8.3g}",
        flush=True,
    )
    return difference <= limit


if __name__ == "__main__":
    os.environ.update(OFFLINE)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for last_file, make in (("nms.onnx", export_yolo), ("voices.npz", fetch_models)):
        if not (FOLDER / last_file).exists():
            make()
    print("application   plain ms  switched  speed-up  difference   limit")
    differing = [name for name in sys.argv[1:] or CLIENTS if not measure(name)]
    sys.exit(f"Results differ: {', '.join(differing)}" if differing else 0)

"""Programs that use onnxruntime through other people's libraries, and know nothing of convopt.

`switch.py` runs each of them plainly and under `convopt exec`. For each number on stdin, a program
handles that request, saves its result, and prints the seconds that it took.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

SENTENCES = (
    "The ferry leaves at nine.",
    "Rain had fallen all night, and the river stood higher than the old bridge.",
    "Please keep your ticket until the end of the journey.",
    "Nobody in the village could remember who had planted the walnut tree.",
    "Turn left after the second mill, and follow the path uphill.",
    "A good compiler explains each of its decisions.",
    "She counted the lamps along the harbour wall twice.",
    "Is there any bread left for tomorrow morning?",
    "The library opens late on Thursdays, except in August.",
)
Client = Callable[[int], Callable[[], np.ndarray]]  # It readies a request, outside the timing.


def yolo(file: str, folder: Path) -> Client:
    import cv2
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    model = YOLO(folder / file, task="detect")
    photographs = [cv2.imread(str(path)) for path in sorted(ASSETS.glob("*.jpg"))]

    def request(number: int) -> Callable[[], np.ndarray]:
        image = photographs[number % len(photographs)][: 720 - 24 * number].copy()
        return lambda: model.predict(image, verbose=False)[0].boxes.data.numpy()

    return request


def piper(folder: Path) -> Client:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / "piper.onnx")
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak(text: str) -> np.ndarray:
        return np.hstack([each.audio_float_array for each in voice.synthesize(text, without_noise)])

    return lambda number: partial(speak, SENTENCES[number])


def rapidocr(folder: Path) -> Client:
    import cv2
    from rapidocr import RapidOCR

    reader = RapidOCR(params={"Global.log_level": "error"})

    def request(number: int) -> Callable[[], np.ndarray]:
        page = np.full((600 + 20 * number, 1100 - 15 * number, 3), 245, np.uint8)
        for row, text in enumerate(np.roll(SENTENCES, number)):
            place, scale = (20 + 5 * row, 50 + 60 * row), 0.7 + 0.02 * number
            cv2.putText(page, text, place, cv2.FONT_HERSHEY_SIMPLEX, scale, (20, 20, 20), 2)
        return lambda: np.array(reader(page).txts)

    return request


def kokoro(folder: Path, optimise: bool = True) -> Client:
    import onnxruntime
    from kokoro_onnx import Kokoro

    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(folder / "kokoro.onnx", options)
    speaker = Kokoro.from_session(session, folder / "voices.npz")
    return lambda number: lambda: speaker.create(SENTENCES[number], "seeded", trim=False)[0]


CLIENTS = {
    "yolo-static": partial(yolo, "static.onnx"),
    "yolo-dynamic": partial(yolo, "dynamic.onnx"),
    "yolo-nms": partial(yolo, "nms.onnx"),
    "piper": piper,
    "rapidocr": rapidocr,
    "kokoro": kokoro,
}
# These show how far onnxruntime is from itself, on a model that magnifies its rounding.
CONTROLS = {"kokoro-unoptimised": partial(kokoro, optimise=False)}

if __name__ == "__main__":
    name, folder, result = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr  # The libraries print too.
    client = (CLIENTS | CONTROLS)[name](Path(folder))
    for line in sys.stdin:
        handle = client(int(line))
        start = time.perf_counter()
        array = handle()
        seconds = time.perf_counter() - start
        np.save(result, array)
        print(seconds, file=answers, flush=True)

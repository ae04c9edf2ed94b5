"""An ultralytics training script that knows nothing of this package. It prints its losses."""

import os
from pathlib import Path

os.environ.update(YOLO_VERBOSE="false", YOLO_OFFLINE="true", YOLO_CONFIG_DIR=os.getcwd())

import numpy
from PIL import Image, ImageFont
from ultralytics import YOLO
from ultralytics.utils import USER_CONFIG_DIR

# It would download a font if it found none.
(USER_CONFIG_DIR / "Arial.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
random = numpy.random.default_rng(0)
for folder in ("images", "labels"):
    Path(folder).mkdir()
for index in range(12):
    pixels = random.integers(0, 100, (128, 128, 3), dtype=numpy.uint8)
    x, y = random.integers(32, 96, 2)
    pixels[y - 20 : y + 20, x - 20 : x + 20] += 150
    Image.fromarray(pixels).save(f"images/{index}.png")
    Path(f"labels/{index}.txt").write_text(f"0 {x / 128} {y / 128} 0.3125 0.3125")
Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: [square]")

model = YOLO("yolo11n.yaml")
model.add_callback("on_train_batch_end", lambda trainer: print("loss", trainer.loss.item()))
model.train(
    data="data.yaml",
    device="cpu",
    epochs=1,
    imgsz=128,
    batch=4,
    optimizer="SGD",
    amp=False,
    plots=False,
    project=Path.cwd(),
)

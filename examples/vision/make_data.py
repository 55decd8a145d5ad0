"""Writes random crops of scikit-image's photographs as JPEGs, one class each: python make_data.py DIRECTORY"""

import random
import sys
from pathlib import Path

import skimage.data
from PIL import Image

random.seed(0)
for name in ("astronaut", "brick", "coffee", "rocket"):  # "brick" is grayscale.
    photo, class_directory = Image.fromarray(getattr(skimage.data, name)()), Path(sys.argv[1], "photos", name)
    class_directory.mkdir(parents=True, exist_ok=True)
    for index in range(50):
        left, top, right, bottom = (random.randrange(140) for _ in range(4))
        photo.crop((left, top, photo.width - right, photo.height - bottom)).save(class_directory / f"{index:02}.jpg")

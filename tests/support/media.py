"""Tokenizers, images, audio and video for tests."""

import io
import subprocess
from pathlib import Path

import numpy as np
import skimage
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import feedline as fl
from support.servers import require, require_program

#: The ids of the small tokenizer, which splits at spaces.
VOCABULARY = {word: number for number, word in enumerate(["<unk>", "<end>", "a", "ab", "é", "of", "text"])}


def build_small_tokenizer():
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def get_gpt2_path():
    """From the Hugging Face cache, where `hf download openai-community/gpt2 tokenizer.json` puts it."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache("openai-community/gpt2", "tokenizer.json")
    return Path(require("gpt2's tokenizer.json", isinstance(path, str) and path))


def load_photo(name):
    """One of the photographs that come with scikit-image."""
    return Image.open(Path(skimage.data_dir, name))


def encode_image(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def encode_audio(samples, sample_rate, format="WAV", **options):
    import soundfile

    soundfile.write(buffer := io.BytesIO(), samples, sample_rate, format=format, **options)
    return buffer.getvalue()


def encode_gray_video(levels):
    """A lossless video of 2 by 2 pixels, with one frame for each gray level."""
    import av

    with av.open(buffer := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("ffv1", 10, width=2, height=2, pix_fmt="bgr0")
        frames = [av.VideoFrame.from_ndarray(np.full((2, 2, 3), level, np.uint8)) for level in levels]
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return buffer.getvalue()


def run_ffmpeg(*arguments):
    """Returns the standard output."""
    return subprocess.check_output([require_program("ffmpeg"), "-v", "error", "-nostdin", "-y", *map(str, arguments)])


def from_files(**columns):
    """A dataset with a bytes column for each list of file contents."""
    return fl.from_arrays({name: np.array(files, object) for name, files in columns.items()})

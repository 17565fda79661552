"""From files to cells: against transformers, in the forms that people save, and broken."""

import base64
import hashlib
import json

import hypothesis
import numpy as np
import PIL.Image
import pytest
from hypothesis import strategies as st

from kapitsa_jax.chat import pixels
from kapitsa_jax.chat.conversation import ImageFile
from kapitsa_jax.errors import RequestError, StartupError
from kapitsa_jax.models.loading.source import Source
from kapitsa_jax.models.preprocessing import read_preprocessing
from tests.pictures import claiming, image_file, picture, saved

CONFIG = {"vision_config": {"patch_size": 16}}
PUBLISHED = read_preprocessing(Source("", CONFIG, None))
MOST = 16384
# Whole cells, and enough of them, so that nothing is resized.
UPRIGHT = picture(0, 256, 320)
FILES = {
    "published": {
        "size": {"longest_edge": 16777216, "shortest_edge": 65536},
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    },
    "defaults": {},
    "older names": {"min_pixels": 4096, "max_pixels": 40000, "resample": 2},
    "unscaled": {"do_rescale": False, "image_mean": 120, "image_std": 60},
    "unnormalised": {"do_normalize": False, "rescale_factor": 0.01},
}


def seen(data):
    cells = pixels.read_cells(image_file(data), PUBLISHED, MOST)
    return cells.swapaxes(1, 2).reshape(32 * len(cells), -1, 3).astype(int)


def settings_from(folder, name="preprocessor_config.json", **content):
    (folder / name).write_text(json.dumps(content))
    return read_preprocessing(Source("", CONFIG, folder))


@pytest.mark.parametrize("name", FILES)
def test_preprocessing_equals_transformers(name, tmp_path):
    from transformers import Qwen2VLImageProcessorPil

    settings = settings_from(tmp_path, patch_size=16, **FILES[name])
    processor = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    for height, width in ((1, 1), (7, 500), (80, 48), (272, 304), (333, 1001)):
        noise = np.random.default_rng(width).integers(0, 256, (height, width, 4), np.uint8)
        for image in (PIL.Image.fromarray(noise), PIL.Image.fromarray(noise[..., :3])):
            cells = pixels.read_cells(image_file(image), settings, MOST)
            theirs = processor(images=[image], return_tensors="np")
            assert theirs["image_grid_thw"].tolist() == [[1, *(2 * n for n in cells.shape[:2])]]
            ours = (cells * settings.scale + settings.shift).reshape(-1, 2, 16, 2, 16, 3)
            ours = ours.transpose(0, 1, 3, 5, 2, 4).reshape(-1, 3, 1, 256)
            assert np.abs(theirs["pixel_values"].reshape(-1, 3, 2, 256) - ours).max() < 1e-5


@hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=300)
@hypothesis.given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 300))
def test_sizes_are_transformers_and_keep_to_a_limit(height, width, limit):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    hypothesis.assume(max(height, width) <= 200 * min(height, width))
    rows, columns = PUBLISHED.grid(height, width, MOST)
    assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 65536, 16777216)
    rows, columns = PUBLISHED.grid(height, width, limit)
    assert 1 <= rows * columns <= limit
    # Tokens are counted before it is known whether EXIF turns the image.
    assert np.prod(PUBLISHED.grid(width, height, limit)) == rows * columns


def test_the_newer_processor_file_comes_first(tmp_path):
    assert settings_from(tmp_path, max_pixels=5000).most_pixels == 5000
    assert settings_from(tmp_path, "processor_config.json").most_pixels == 5000
    nested = {"image_processor": {"max_pixels": 6000}}
    assert settings_from(tmp_path, "processor_config.json", **nested).most_pixels == 6000


@pytest.mark.parametrize(
    "wrong",
    [
        {"patch_size": 14},
        {"do_resize": False},
        {"size": 224},
        {"resample": "bicubic"},
        {"image_mean": [0.5, 0.5]},
        {"image_std": 0},
    ],
)
def test_settings_that_cannot_be_honoured_are_named(wrong, tmp_path):
    with pytest.raises(StartupError, match=f"preprocessor_config.json .*{next(iter(wrong))}"):
        settings_from(tmp_path, **wrong)


@pytest.mark.parametrize(
    ("format", "mode", "options", "error"),
    [
        ("PNG", "RGB", {}, 0),
        ("PNG", "RGBA", {}, 0),
        ("PNG", "L", {}, 0),
        ("PNG", "LA", {}, 0),
        ("PNG", "P", {}, 0),
        ("PNG", "1", {}, 0),
        ("JPEG", "RGB", {"progressive": True}, 2),
        ("JPEG", "L", {}, 2),
        ("JPEG", "CMYK", {}, 2),
        ("MPO", "RGB", {"save_all": True, "append_images": [picture(1)]}, 2),
        ("WEBP", "RGB", {"lossless": True}, 0),
        ("WEBP", "RGB", {"save_all": True, "append_images": [picture(1, 256, 320)]}, 3),
        ("GIF", "P", {"save_all": True, "append_images": [picture(1, 256, 320)]}, 0),
    ],
)
def test_formats_and_modes(format, mode, options, error):
    image = UPRIGHT.convert(mode)
    assert np.abs(seen(saved(image, format, **options)) - image.convert("RGB")).mean() <= error


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_the_image_upright(format):
    flips = PIL.Image.Transpose
    # How a camera stores an upright scene, by the orientation that it notes.
    stored = {
        2: flips.FLIP_LEFT_RIGHT,
        3: flips.ROTATE_180,
        6: flips.ROTATE_90,
        8: flips.ROTATE_270,
    }
    for orientation, flip in stored.items():
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        assert np.abs(seen(saved(UPRIGHT.transpose(flip), format, exif=exif)) - UPRIGHT).mean() < 3
    broken = saved(UPRIGHT, format, exif=b"Exif\0\0nonsense")
    assert np.abs(seen(broken) - UPRIGHT).mean() < 3


def test_what_is_transparent_is_white():
    dark = np.zeros((256, 256), np.uint8)
    dark[:, 128:] = 1
    palette = PIL.Image.fromarray(dark).convert("P")
    palette.putpalette([9, 9, 9, 0, 0, 0])
    alpha = PIL.Image.fromarray(np.stack([0 * dark] * 3 + [255 * dark], axis=2))
    files = [
        saved(palette, "GIF", transparency=0),
        saved(palette, "PNG", transparency=0),
        saved(alpha, "PNG"),
        saved(alpha.convert("LA"), "PNG"),
        saved(alpha, "WEBP", lossless=True),
        saved(PIL.Image.fromarray(7 - 7 * dark.astype(np.uint16)), "PNG", transparency=7),
    ]
    for data in files:
        assert (seen(data) == 255 - 255 * dark[..., None]).all()


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = np.asarray(UPRIGHT.convert("L"))
    assert (seen(PIL.Image.fromarray(grey.astype(np.uint16) * 257)) == grey[..., None]).all()


@pytest.mark.parametrize("piece", [7, 1 << 18])
def test_base64_as_tools_write_it(monkeypatch, piece):
    monkeypatch.setattr("kapitsa_jax.chat.conversation._SLICE_CHARACTERS", piece)
    data = saved(UPRIGHT) + b"\0"
    data += b"\0" * (len(data) % 3 == 0)
    wrapped = base64.encodebytes(data).decode()
    for text in (wrapped, wrapped.replace("\n", "\r\n"), base64.urlsafe_b64encode(data).decode()):
        for file in (ImageFile(text, ""), ImageFile(text.rstrip("=\r\n"), "")):
            assert pixels._decoded(file).read() == data
            assert file.digest == hashlib.sha256(file.data.encode()).digest()
            assert pixels.measure(file) == UPRIGHT.size


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no PNG, JPEG, WebP or GIF"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "no PNG, JPEG, WebP or GIF"),
        (saved(UPRIGHT, "TIFF"), "no PNG, JPEG, WebP or GIF"),
        (saved(UPRIGHT)[:2000], "damaged: .*truncated"),
        (saved(UPRIGHT, "JPEG")[:2000], "damaged: .*truncated"),
        (claiming(8193, 8192), "more than 67,108,864 pixels: it is 8193 x 8192"),
        (claiming(10**5, 10**5), "more than 67,108,864 pixels"),
        (claiming(201, 1), "200 times"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(RequestError, match=f"The image in the test .*{cause}"):
        seen(data)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_random_damage_gives_an_image_or_a_refusal(format):
    random, data, refused = np.random.default_rng(0), saved(picture(0, 24, 24), format), 0
    for _ in range(60):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(12, len(data), 3)] = random.integers(0, 256, 3)
        try:
            cells = pixels.read_cells(image_file(damaged.tobytes()), PUBLISHED, 4)
            assert cells.shape[2:] == (32, 32, 3)
        except RequestError:
            refused += 1
    assert refused

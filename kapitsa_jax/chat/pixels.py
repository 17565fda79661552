"""From an image file, as people save them, to the cells that the vision tower takes."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
import PIL.Image
import PIL.ImageOps

from kapitsa_jax.chat.conversation import ImageFile
from kapitsa_jax.errors import RequestError
from kapitsa_jax.interface.images import Cells
from kapitsa_jax.models.preprocessing import Preprocessing

MAX_PIXELS = 8192 * 8192
MAX_RATIO = 200  # Of the sides. transformers refuses more too.
_STRIP_PIXELS = 1 << 20
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_NO_DIGITS = bytes(b for b in range(128) if not (chr(b).isalnum() or b in b"+/-_"))

# Pillow warns only of sizes that we refuse anyway.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


def measure(file: ImageFile) -> tuple[int, int]:
    """Width and height from the header, before any EXIF rotation."""
    with _opened(file) as image:
        return image.size


def read_cells(file: ImageFile, settings: Preprocessing, most_tokens: int) -> Cells:
    """Reads only the first frame of an animation."""
    with _opened(file) as image:
        image.load()
        upright = _in_colour(_upright(image))
    del image  # Unless it is `upright` too, its memory goes before resizing takes more.
    cell, (rows, columns) = settings.cell, settings.grid(upright.height, upright.width, most_tokens)
    pixels = np.asarray(upright.resize((columns * cell, rows * cell), settings.resample))
    return np.ascontiguousarray(pixels.reshape(rows, cell, columns, cell, 3).swapaxes(1, 2))


@contextlib.contextmanager
def _opened(file: ImageFile) -> Iterator[PIL.Image.Image]:
    def refusal(problem: str) -> RequestError:
        return RequestError(f"The image in {file.place} {problem}.", "invalid_image")

    too_large = f"has more than {MAX_PIXELS:,} pixels"
    try:
        data = _decoded(file)
    except ValueError:
        raise refusal("is not valid base64") from None
    try:
        image = PIL.Image.open(data, formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise refusal(f"{too_large}: it is {image.width} x {image.height}")
        if max(image.size) > MAX_RATIO * min(image.size):
            raise refusal(f"has one side more than {MAX_RATIO} times the other")
        yield image
    except RequestError:
        raise
    except PIL.Image.DecompressionBombError:
        raise refusal(too_large) from None
    except PIL.UnidentifiedImageError:
        raise refusal("is no PNG, JPEG, WebP or GIF, or its header is damaged") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise refusal(f"is damaged: {str(error)[:100]}") from None


def _decoded(file: ImageFile) -> io.BytesIO:
    """Takes both alphabets of base64, line breaks and missing padding."""
    data, rest = io.BytesIO(), b""
    for piece in file.pieces():
        digits, padding, _ = piece.encode("ascii").partition(b"=")
        rest += digits.translate(None, _NO_DIGITS)
        whole = len(rest) // 4 * 4
        data.write(base64.urlsafe_b64decode(rest[:whole]))
        rest = rest[whole:]
        if padding:
            break
    data.write(base64.urlsafe_b64decode(rest + b"=="))
    data.seek(0)
    return data


def _upright(image: PIL.Image.Image) -> PIL.Image.Image:
    # Good images often have broken EXIF. Pillow fails on it only after it has rotated the pixels.
    with contextlib.suppress(Exception):
        PIL.ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_colour(image: PIL.Image.Image) -> PIL.Image.Image:
    """8-bit RGB, on white where it is transparent. Only a strip is ever copied several times."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    whole, rows = PIL.Image.new("RGB", image.size), max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        whole.paste(_strip_in_colour(strip), (0, top))
    return whole


def _strip_in_colour(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale.
        grey = np.asarray(image)
        clear = grey == image.info.get("transparency", -1)
        image = PIL.Image.fromarray(np.where(clear, 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

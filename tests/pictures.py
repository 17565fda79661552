"""Seeded pictures, and their files as a client sends them."""

import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image

from kapitsa_jax.chat.conversation import ImageFile


def picture(seed=0, height=96, width=160):
    """Smooth, so that lossy formats keep it, and unlike itself turned or mirrored."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def claiming(width, height):
    """A PNG whose header gives this size."""
    data = saved(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def encoded(data):
    return base64.b64encode(data if isinstance(data, bytes) else saved(data)).decode()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{encoded(data)}"


def image_file(data, low_detail=False):
    return ImageFile(encoded(data), "the test", low_detail)

"""Images in a request. They come inline: the server fetches nothing."""

from kapitsa_jax.chat.conversation import ImageFile
from kapitsa_jax.server.fields import Fields

_DETAILS = ("auto", "low", "high", "original")
_LONGEST_HEAD = 256
_VIDEOS = ("video", "video_url", "input_video")


def refuse_video(part: Fields) -> None:
    if part.get("type") in _VIDEOS:
        part.fail("type", "is video, which is not supported")


def left_out(kind: str) -> str:
    """Takes the place of a part of a tool's result."""
    return f"[{kind} left out: this server cannot read it]"


def is_inline(url: object) -> bool:
    return isinstance(url, str) and url[:5].lower() == "data:"


def from_url(holder: Fields, key: str) -> ImageFile:
    """OpenAI's form: a data URL beside `detail`."""
    url = holder.string(key)
    if not is_inline(url):
        holder.fail(key, "must be a data: URL, since this server fetches no images")
    head, comma, _ = url[:_LONGEST_HEAD].lower().partition(",")
    if not (comma and head.endswith(";base64")):
        holder.fail(key, "must have the form data:image/png;base64,...")
    _check_kind(holder, key, head.removeprefix("data:"))
    low = holder.one_of("detail", _DETAILS, "auto") == "low"
    return ImageFile(url[url.index(",") + 1 :], holder.place(key), low)


def from_source(block: Fields) -> ImageFile:
    """Anthropic's form."""
    source = block.object("source", required=True)
    if source.string("type") == "url":
        return from_url(source, "url")
    source.one_of("type", ("base64",))
    _check_kind(source, "media_type", source.string("media_type", ""))
    return ImageFile(source.string("data"), source.place("data"))


def _check_kind(holder: Fields, key: str, media_type: str) -> None:
    """Clients often name the wrong image format, so among those the file itself decides."""
    if media_type.startswith("video/"):
        holder.fail(key, "is video, which is not supported")

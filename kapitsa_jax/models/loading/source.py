"""Finds a model's files: a folder, a GGUF file, a preset or a hub id. Imports no JAX."""

import contextlib
import dataclasses
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kapitsa_jax.children import child_environment
from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.loading import hub
from kapitsa_jax.models.loading.folder import CONFIG, read_config, read_json, safetensors_in
from kapitsa_jax.models.loading.gguf import config as gguf_config
from kapitsa_jax.models.loading.gguf import names as gguf_names
from kapitsa_jax.models.loading.gguf.header import TruncatedError, has_magic, parse, read_header
from kapitsa_jax.models.loading.gguf.text import check_tokenizer

PRESETS = Path(__file__).parents[1] / "presets"


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    config: dict[str, Any]
    folder: Path | None  # None for a preset, which has random weights and no tokenizer.
    gguf: tuple[Path, ...] = ()  # Its shards. They hold everything, and the folder is not read.

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config."""
        return self.config.get("text_config") or self.config


def preset_names(presets: Path = PRESETS) -> list[str]:
    return sorted(path.stem for path in presets.glob("*.json"))


def find_source(
    model: str,
    revision: str | None = None,
    presets: Path = PRESETS,
    validate: Callable[[Source], object] = lambda source: None,
) -> Source:
    """Looks for a folder or a GGUF file, then a preset, then a hub id, which it downloads.

    `validate` is called before any weight is downloaded, and raises StartupError to prevent that.
    """

    def read(folder: Path) -> Source:
        return Source(model, read_config(model, folder), folder)

    folder = Path(model).expanduser()
    is_preset = model.lower() in preset_names(presets)
    if revision is not None and (folder.exists() or is_preset):
        raise StartupError(f"--revision applies to a hub id, and {model} is not one.")
    if folder.is_file():
        if not (gguf_names.is_gguf(model) or has_magic(folder)):
            raise StartupError(f"{model} is a file, and not GGUF; give the folder of {CONFIG}.")
        return _read_gguf(model, folder.parent, gguf_names.shard_names(folder.name))
    if folder.is_dir():
        return _read_only_gguf(model, folder) or read(folder)
    if is_preset:
        return Source(model, read_json(presets / f"{model.lower()}.json"), None)
    repo, _, tag = model.partition(":")
    if gguf_names.is_gguf(repo) and (repo.count("/") != 1 or folder.parent.is_dir()):
        raise StartupError(f"There is no file {model}. On the hub, give one as owner/repo:Q4_K_M.")

    def validate_gguf(start: bytes, name: str) -> None:
        with contextlib.suppress(TruncatedError):  # A longer header is checked after the download.
            check_tokenizer(header := parse(start, Path(name)))
            validate(Source(model, gguf_config.read_config(header, with_tensors=False), None))

    try:
        if tag:
            return _read_gguf(model, *hub.download_gguf(repo, tag, revision, validate_gguf))
        return read(hub.download(model, revision, lambda folder: validate(read(folder))))
    except hub.NotOnHubError as error:
        raise StartupError(
            f"{model} is no folder and no preset ({', '.join(preset_names(presets))}), "
            f"and the hub did not supply it: {error}"
        ) from error


def _read_gguf(model: str, folder: Path, names: Sequence[str]) -> Source:
    paths = tuple(folder / name for name in names)
    return Source(model, gguf_config.read_config(read_header(paths)), folder, paths)


def _read_only_gguf(model: str, folder: Path) -> Source | None:
    """Of a folder that has GGUF files in place of safetensors."""
    models = gguf_names.models_among(path.name for path in folder.glob("*"))
    if not models or safetensors_in(folder):
        return None
    if models[1:]:
        raise StartupError(f"{model} holds several models; give one of {', '.join(models)}.")
    return _read_gguf(model, folder, gguf_names.shard_names(models[0]))


def validate_in_subprocess(source: Source) -> None:
    """Refuses what `families.configure` does. That loads JAX, so another process runs it."""
    refusal = subprocess.run(
        [sys.executable, "-P", "-m", "kapitsa_jax.models.families"],
        input=pickle.dumps(source),
        stdout=subprocess.PIPE,
        env=child_environment(),
        check=False,  # If it fails for another reason, so will the engine, which then says why.
    ).stdout
    if refusal:
        raise StartupError(refusal.decode())

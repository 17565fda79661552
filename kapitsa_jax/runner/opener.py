"""Finds a model, and opens its engine. Importing this module loads no JAX."""

import dataclasses
from typing import TYPE_CHECKING

from kapitsa_jax.interface.options import ModelOptions, TierOptions
from kapitsa_jax.models.loading.source import Source, find_source, validate_in_subprocess

if TYPE_CHECKING:
    from kapitsa_jax.engine.core import Engine


def find_model(options: ModelOptions) -> Source:
    """A vision tower that is left out is not read either, so its settings may be anything."""

    def as_asked(source: Source) -> Source:
        if options.image_tokens:
            return source
        text_only = {key: value for key, value in source.config.items() if key != "vision_config"}
        return dataclasses.replace(source, config=text_only)

    found = find_source(
        options.model, options.revision, validate=lambda s: validate_in_subprocess(as_asked(s))
    )
    return as_asked(found)


def open_model(
    model: ModelOptions, tiers: TierOptions, source: Source | None = None, owns_process: bool = True
) -> "Engine":
    """Raises StartupError. Unless it `owns_process`, step it inside `interpreter.stepping`."""
    from kapitsa_jax.runner.startup import open_engine

    return open_engine(model, tiers, source or find_model(model), owns_process)

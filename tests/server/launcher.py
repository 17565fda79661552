"""`kapitsa serve` with scripted tokens, on the stand-in device or on random weights."""

import dataclasses
import functools
import sys
import time
from pathlib import Path

from absl import flags

from kapitsa_jax.chat.model import load_chat_model
from kapitsa_jax.cli import engine_flags, serve
from kapitsa_jax.engine.core import Engine
from kapitsa_jax.errors import StartupError
from kapitsa_jax.models.source import find_source
from tests.server.scripted import Scripted
from tests.standin import StandIn


def open_standin(options, tiers, script):
    source = find_source(options.model)
    device = StandIn(
        thorough=False,
        vocab_size=source.config["vocab_size"],
        slots=options.max_sequences or 8,
        max_context=options.max_context or 131072,
        pages=4096,
    )
    device.log = _Nothing()
    return Engine(Scripted(device, load_chat_model(source), script), b"stand-in", tiers)


def open_random(options, tiers, script):
    """The real device, with random weights in the shape of a folder's config."""
    from kapitsa_jax.engine.startup import start_device
    from kapitsa_jax.models.families import configure

    source = find_source(options.model)
    opened = start_device(configure(source), None, options)
    return Engine(Scripted(opened.runner, load_chat_model(source), script), opened.namespace, tiers)


def open_never(options, tiers, script):
    """Loads for as long as the script's file exists, then fails."""
    while script.exists():
        time.sleep(0.02)
    raise StartupError("The weights are missing.")


class _Nothing:
    def append(self, _):
        pass


def main():
    script = flags.DEFINE_string("script", None, "The script's file.")
    device = flags.DEFINE_string("device", "standin", "Names the opener.")
    patience = flags.DEFINE_list("patience", [], "Seconds before a keep-alive, and a stall.")
    flags.FLAGS(sys.argv)
    model, options = engine_flags.model_options(), serve.server_options()
    if patience.value:
        keep_alive, stall = map(float, patience.value)
        options = dataclasses.replace(options, keep_alive_seconds=keep_alive, stall_seconds=stall)
    opener = globals()[f"open_{device.value}"]
    try:
        serve.serve(
            options,
            functools.partial(find_source, model.model),
            functools.partial(opener, model, engine_flags.tier_options(), Path(script.value)),
        )
    except StartupError as error:
        sys.exit(f"kapitsa: {error}")

"""The commands, and how their errors reach the user."""

import sys

import typer

from kvcache.cli import terminal
from kvcache.cli.audit import audit
from kvcache.cli.bench import bench
from kvcache.cli.chat import chat
from kvcache.cli.formats import formats
from kvcache.cli.generate import generate
from kvcache.cli.plan import plan
from kvcache.cli.quality import quality
from kvcache.cli.warm import warm
from kvcache.errors import KVCacheError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, plan, audit, quality, formats, warm, bench):
    app.command()(command)


@app.callback()
def _about() -> None:
    """A quantized, tiered KV cache for long-context decoding."""


def run() -> None:
    """typer itself deals with bad flags, Ctrl-C and a closed pipe."""
    try:
        if sys.stdout is None:
            raise KVCacheError("Standard output is closed. To discard it, send it to /dev/null.")
        with terminal.plain_warnings():
            app(prog_name="kvcache")
    except (KVCacheError, OSError) as error:
        terminal.say("Error", str(error), "red")
        sys.exit(1)

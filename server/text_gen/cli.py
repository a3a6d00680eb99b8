"""`text-gen-server`. Each command imports what it needs, so that none pays for another's libraries."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from text_gen import events
from text_gen.errors import Failure

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")]
Revision = Annotated[str | None, typer.Option(envvar="REVISION", help="A branch, tag or commit.")]
Cache = Annotated[Path | None, typer.Option(envvar="HUGGINGFACE_HUB_CACHE", help="Where downloads are kept.")]


@app.callback()
def _main() -> None:
    """Tools that come with text-gen. To serve a model, run text-gen-launcher."""


@app.command()
def download_weights(model: Model, revision: Revision = None, huggingface_hub_cache: Cache = None) -> None:
    """Fill the cache with the files needed to serve a model, and print their folder."""
    from text_gen.checkpoint.find import find

    try:
        typer.echo(find(model, revision, huggingface_hub_cache).folder)
    except Failure as failure:
        typer.echo(f"error: {failure.what}\n  why: {failure.why}\n  fix: {failure.remedy}", err=True)
        raise typer.Exit(1) from None


@app.command(hidden=True)
def prepare(model: Model, revision: Revision = None, huggingface_hub_cache: Cache = None) -> None:
    """For the launcher: do all that comes before the shards start."""
    with events.reporting():
        from text_gen.checkpoint.find import find

        found = find(model, revision, huggingface_hub_cache, events.progress)
        events.emit("prepared", id=found.id, sha=found.sha, folder=str(found.folder), tokenizer=str(found.tokenizer))


@app.command(hidden=True)
def serve(
    folder: Path,
    socket: Annotated[Path, typer.Option()],
    rank: int = 0,
    world_size: int = 1,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    dtype: Literal["float32", "float16", "bfloat16"] | None = None,
    shared_memory_fd: int | None = None,
) -> None:
    """For the launcher: run one shard."""
    with events.reporting():
        from text_gen.shard import serve as serve_shard

        serve_shard(
            folder,
            rank=rank,
            world_size=world_size,
            socket=socket,
            device=device,
            dtype=dtype,
            shared_memory_fd=shared_memory_fd,
        )

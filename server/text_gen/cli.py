"""`text-gen-server`. Each command imports what it needs, so that none pays for another's libraries."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from text_gen.errors import Failure

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[str, typer.Argument(help="A model on the Hugging Face Hub, or a folder.")]
Revision = Annotated[str | None, typer.Option(envvar="REVISION", help="A branch, tag or commit.")]
Cache = Annotated[Path | None, typer.Option(envvar="HUGGINGFACE_HUB_CACHE", help="Where downloads are kept.")]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", envvar="TRUST_REMOTE_CODE", help="Run the model's own Python code.")
]


@app.callback()
def _main() -> None:
    """Tools that come with text-gen. To serve a model, run text-gen-launcher."""


@app.command()
def download_weights(
    model: Model,
    revision: Revision = None,
    huggingface_hub_cache: Cache = None,
    # TGI's. Both formats of weights are served as they are, and no code runs here.
    extension: Annotated[str | None, typer.Option(hidden=True)] = None,
    auto_convert: Annotated[bool | None, typer.Option(hidden=True)] = None,
    logger_level: Annotated[str | None, typer.Option(hidden=True)] = None,
    json_output: Annotated[bool | None, typer.Option(hidden=True)] = None,
    trust_remote_code: Annotated[bool | None, typer.Option(hidden=True)] = None,
    merge_lora: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Fill the cache with the files needed to serve a model, and print their folder."""
    from text_gen.checkpoint.find import find

    unused = {
        "extension": extension,
        "auto-convert": auto_convert,
        "logger-level": logger_level,
        "json-output": json_output,
        "trust-remote-code": trust_remote_code,
    }
    _ignore(unused, "the files are the same either way")
    with _printing_failures():
        if merge_lora:
            raise Failure("--merge-lora is not supported", "text-gen loads no adapters", "Merge it with peft")
        typer.echo(find(model, revision, huggingface_hub_cache).folder)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def verify(
    context: typer.Context,
    model: Model,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt to compare on. May be repeated.")] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference in logprob that passes.")] = 0.05,
    revision: Revision = None,
    huggingface_hub_cache: Cache = None,
    trust_remote_code: Trust = False,
    # A deployment's flags may have these, but the server here is private.
    hostname: Annotated[str | None, typer.Option(hidden=True)] = None,
    port: Annotated[str | None, typer.Option("--port", "-p", hidden=True)] = None,
    api_key: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a model and compare its logprobs with transformers'. Other flags after MODEL go to the launcher."""
    from text_gen.checkpoint.find import find

    _ignore({"hostname": hostname, "port": port, "api-key": api_key}, "the server is private to this command")
    with _printing_failures():
        folder = find(model, revision, huggingface_hub_cache).folder
        from text_gen.backends.fallback.source import Source
        from text_gen.verify import PROMPTS, compare

        flags = ["--model-id", str(folder), *context.args, *["--trust-remote-code"] * trust_remote_code]
        comparisons = compare(Source.find(folder, trust_remote_code=trust_remote_code), flags, prompt or PROMPTS)
        for item in comparisons:
            typer.echo(
                f"{item.prompt_tokens} prompt tokens and {item.generated_tokens} generated: logprobs differ by at most "
                f"{item.largest_difference:.6f}, and greedy choices fall short by at most {item.largest_regret:.6f}"
            )
        typer.echo(f"Largest difference: {max(item.largest_difference for item in comparisons):.6f}")
        if not all(item.largest_difference <= tolerance and item.largest_regret <= tolerance for item in comparisons):
            remedy = "Rule rounding out with --dtype float32 and no --quantize; if they still differ, please report it"
            raise Failure("text-gen and transformers disagree", f"the tolerance is {tolerance}", remedy)


@app.command()
def bench(
    url: Annotated[str, typer.Argument(help="A server with OpenAI's API, such as http://localhost:3000.")],
    concurrency: Annotated[str, typer.Option(help="The numbers of streams to try.")] = "1,2,4,8,16",
    requests: Annotated[int, typer.Option(min=1, help="How many each stream sends, one after another.")] = 3,
    prompt_words: Annotated[int, typer.Option(min=1, help="Random common words, of about a token each.")] = 64,
    max_tokens: Annotated[int, typer.Option(min=1, help="The length of an answer.")] = 64,
    ignore_eos: Annotated[bool, typer.Option(help="Ask for answers of full length. Not all servers can.")] = True,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions, not /v1/completions.")] = False,
    model: Annotated[str | None, typer.Option(help="By default, the first that the server lists.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="API_KEY", help="Sent as a bearer token.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the figures to this file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw latency against throughput: .svg, .png or .pdf.")] = None,
) -> None:
    """Measure a server's throughput and latency at several numbers of streams."""
    from text_gen.bench.client import Endpoint
    from text_gen.bench.command import Load, parse_streams, parse_url, run

    with _printing_failures():
        load = Load(parse_streams(concurrency), requests, prompt_words, max_tokens, ignore_eos)
        run(Endpoint(parse_url(url), model or "", api_key, chat), load, json, chart)


def _ignore(options: Mapping[str, object], reason: str) -> None:
    if given := [f"--{name}" for name, value in options.items() if value is not None]:
        typer.echo(f"Ignoring {', '.join(given)}: {reason}", err=True)


@contextmanager
def _printing_failures() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        typer.echo(f"error: {failure.what}\n  why: {failure.why}\n  fix: {failure.remedy}", err=True)
        raise typer.Exit(1) from None

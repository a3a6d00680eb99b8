"""`text-gen-server`. Each command imports what it needs, so that none pays for another's libraries."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from text_gen.errors import Failure, is_torch_missing, without_torch

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[str, typer.Argument(help="A model on the Hub, perhaps with a GGUF type; a folder; or a GGUF file.")]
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
    trust_remote_code: Annotated[
        bool, typer.Option(envvar="TRUST_REMOTE_CODE", help="Refuse code that differs from the cached copy's.")
    ] = False,
    base_model: Annotated[bool, typer.Option(help="For a LoRA adapter, fetch the model that it names too.")] = True,
    # TGI's. Both formats of weights are served as they are, and an adapter needs no merging.
    extension: Annotated[str | None, typer.Option(hidden=True)] = None,
    auto_convert: Annotated[bool | None, typer.Option(hidden=True)] = None,
    logger_level: Annotated[str | None, typer.Option(hidden=True)] = None,
    json_output: Annotated[bool | None, typer.Option(hidden=True)] = None,
    merge_lora: Annotated[bool | None, typer.Option(hidden=True)] = None,
) -> None:
    """Fill the cache with the files of a model or an adapter, and print their folder, or a GGUF's first file."""
    from text_gen.adapters.as_model import with_base_model
    from text_gen.checkpoint.files import is_only_adapter
    from text_gen.checkpoint.find import locate, with_weights
    from text_gen.checkpoint.wanted import Wanted

    unused = {
        "extension": extension,
        "auto-convert": auto_convert,
        "logger-level": logger_level,
        "json-output": json_output,
        "merge-lora": merge_lora,
    }
    _ignore(unused, "the files are the same either way")
    with _printing_failures():
        wanted = Wanted(trust_remote_code=trust_remote_code)
        given = locate(model, revision, huggingface_hub_cache, wanted=wanted)
        if given.gguf_files or not is_only_adapter(given.present):
            return typer.echo(with_weights(given).path)
        if base_model:
            with_weights(with_base_model(given, huggingface_hub_cache, None, wanted)[0])
        typer.echo(given.completed().path)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def verify(
    context: typer.Context,
    model: Model,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt to compare on. May be repeated.")] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference in logprob that passes.")] = 0.05,
    revision: Revision = None,
    huggingface_hub_cache: Cache = None,
    trust_remote_code: Trust = False,
    tokenizer_id: Annotated[str | None, typer.Option(envvar="TOKENIZER_ID", help="As for the launcher.")] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter to apply to the model. It needs peft.")] = None,
) -> None:
    """Serve a model and compare it with transformers. Other flags after MODEL go to the launcher."""
    from text_gen.adapters.as_model import with_base_model, with_own_tokenizer
    from text_gen.adapters.source import find_adapter
    from text_gen.checkpoint.borrowed_code import borrowed_code
    from text_gen.checkpoint.files import ADAPTER_CONFIG, has_tokenizer
    from text_gen.checkpoint.find import locate, with_weights
    from text_gen.checkpoint.gguf.folder import Unpacked, unpacked
    from text_gen.checkpoint.overlay import overlay
    from text_gen.checkpoint.wanted import Wanted

    given_flags = _for_private_server(context.args)
    with _printing_failures(), TemporaryDirectory(prefix="text-gen-") as scratch:
        wanted = Wanted(trust_remote_code=trust_remote_code)
        given_model = locate(model, revision, huggingface_hub_cache, wanted=wanted)
        base, own_adapter = with_base_model(given_model, huggingface_hub_cache, None, wanted)
        is_only_adapter, base = base is not given_model, with_weights(base)
        given_model = given_model.completed() if is_only_adapter else base
        found = unpacked(base, Path(scratch, "model"))
        if trust_remote_code:
            # This refuses code that has changed, before transformers runs it.
            borrowed_code(found.folder)
        flags = ["--model-id", str(given_model.path), *given_flags, *["--trust-remote-code"] * trust_remote_code]
        if huggingface_hub_cache:
            flags += ["--huggingface-hub-cache", str(huggingface_hub_cache)]
        tokenizer_source = found
        if own_adapter and is_only_adapter:
            tokenizer_source = with_own_tokenizer(own_adapter.folder, found, Path(scratch)) or found
        if tokenizer_id:
            wanted = Wanted(weights=False, config=False, trust_remote_code=trust_remote_code)
            given = locate(tokenizer_id, None, huggingface_hub_cache, wanted=wanted)
            given = given.completed() if given.gguf_files else given
            flags += ["--tokenizer-id", str(given.path)]
            given = unpacked(given, Path(scratch, "tokenizer"), only_tokenizer=True)
            tokenizer_source = tokenizer_source if has_tokenizer(tokenizer_source.present) else given
        from text_gen.backends.fallback.source import Source
        from text_gen.verify import PROMPTS, compare
        from text_gen.verify.adapter import Applied

        applied = Applied(own_adapter.folder, None) if own_adapter else None
        if adapter:
            applied = Applied(find_adapter(adapter, huggingface_hub_cache).folder, "verified")
            flags += ["--lora-adapters", f"{applied.name}={applied.folder}"]
        folder = found.folder
        if isinstance(found, Unpacked):
            from text_gen.verify.gguf import write_dequantized

            folder = write_dequantized(found, Path(scratch, "dequantized"))
        elif own_adapter and not is_only_adapter:
            # Else transformers would apply it as well.
            folder = overlay(folder, Path(scratch, "base"), {ADAPTER_CONFIG: None})
        # The reference must not share our own reading of a wrapper.
        source = Source.find(folder, trust_remote_code=trust_remote_code, keep_wrapper=True)
        findings = compare(source, tokenizer_source, flags, prompt or PROMPTS, tolerance, applied)
        for finding in findings:
            typer.echo(finding.text)
        if failed := [finding for finding in findings if finding.remedy]:
            why = "they differ in " + " and in ".join(f"the {finding.subject}" for finding in failed)
            remedy = ". ".join(str(finding.remedy) for finding in failed)
            raise Failure("text-gen and transformers disagree", why, remedy)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run_batch(
    context: typer.Context,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="A JSONL file in OpenAI's batch format.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="The results. A job resumes from them.")],
    model: Annotated[str | None, typer.Argument(help="As for the launcher's --model-id.", show_default=False)] = None,
    discard_stale: Annotated[
        bool, typer.Option("--discard-stale", help="Drop earlier answers to other requests or from another model.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Only check the files, the model and the flags.")] = False,
    # As vLLM's run-batch and the launcher name it.
    model_flag: Annotated[str | None, typer.Option("--model", "--model-id", hidden=True)] = None,
) -> None:
    """Answer a file of requests, and resume after a stop. Other flags after MODEL go to the launcher."""
    from text_gen.batch.command import main
    from text_gen.batch.job import Job

    # Beside --model, the first of the launcher's flags is taken for the argument.
    flags = [model, *context.args] if model_flag and model else context.args
    with _printing_failures():
        if not (model := model_flag or model) or model.startswith("-"):
            remedy = "Write it as run-batch MODEL -i IN -o OUT, and then the flags"
            raise Failure("No model is named", "it must come before the launcher's flags", remedy)
        job = Job(model, input_file, output_file, discard_stale)
        raise typer.Exit(main(job, _for_private_server(flags), only_check=check))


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
    # Not API_KEY, which is the key of the user's own server, while the URL can be anybody's.
    api_key: Annotated[str | None, typer.Option(envvar="BENCH_API_KEY", help="Sent as a bearer token.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the figures to this file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw latency against throughput: .svg, .png or .pdf.")] = None,
) -> None:
    """Measure a server's throughput and latency at several numbers of streams."""
    from text_gen.bench.client import Endpoint
    from text_gen.bench.command import Load, parse_streams, parse_url, run

    with _printing_failures():
        load = Load(parse_streams(concurrency), requests, prompt_words, max_tokens, ignore_eos)
        run(Endpoint(parse_url(url), model or "", api_key, chat), load, json, chart)


def _for_private_server(flags: Sequence[str]) -> list[str]:
    from text_gen.private_server import without_access_flags

    kept, dropped = without_access_flags(flags)
    if dropped:
        typer.echo(f"Ignoring {', '.join(dropped)}: the server is private to this command", err=True)
    return kept


def _ignore(options: Mapping[str, object], reason: str) -> None:
    if given := [f"--{name}" for name, value in options.items() if value is not None]:
        typer.echo(f"Ignoring {', '.join(given)}: {reason}", err=True)


@contextmanager
def _printing_failures() -> Iterator[None]:
    try:
        yield
    except (Failure, ModuleNotFoundError) as error:
        failure = without_torch() if is_torch_missing(error) else error
        if not isinstance(failure, Failure):
            raise
        typer.echo(f"error: {failure.what}\n  why: {failure.why}\n  fix: {failure.remedy}", err=True)
        raise typer.Exit(1) from None

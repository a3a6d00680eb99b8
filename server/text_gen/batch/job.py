"""A job from start to end. All that can be refused is refused before the model loads, and before the output changes."""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from text_gen.batch import results
from text_gen.batch.index import Index
from text_gen.batch.lines import read_lines
from text_gen.batch.output import Output
from text_gen.batch.progress import Faults, Progress, say
from text_gen.batch.sender import Sender, ServerLost
from text_gen.errors import Failure
from text_gen.private_server import Address

StartServer = Callable[[], AbstractContextManager[Address]]


@dataclass(frozen=True)
class Job:
    model: str
    """Answers that were made under another name are stale."""
    input: Path
    output: Path
    discard_stale: bool = False


def run(job: Job, start_server: StartServer | None) -> int:
    """Returns how many lines have an error. With no server, it only checks the files."""
    if job.input.exists() and job.output.exists() and job.input.samefile(job.output):
        raise Failure(f"Cannot write {job.output}", "it is the input", "Give -o another file")
    try:
        with closing(Index()) as index, closing(Output(job.output, index)) as output:
            faults = _prepare(job, index, output)
            if start_server:
                _answer(job, index, output, faults, start_server)
            return faults.count
    except sqlite3.OperationalError as error:
        remedy = "Point TMPDIR at a folder with room for the input, and run this again to resume"
        raise Failure("Cannot keep a temporary copy of the input", str(error), remedy) from None


def _prepare(job: Job, index: Index, output: Output) -> Faults:
    for line in read_lines(job.input):
        index.add(line)
    if not index.requests:
        first = next(index.each_bad_line(), None)
        why = f"no line is valid. Line {first.number}: {first.message}" if first else "it is empty"
        remedy = 'Write lines like {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": [...]}}'
        raise Failure(f"{job.input} has no requests", why, remedy)
    stale = output.resume(job.model, discard_stale=job.discard_stale)
    faults = Faults()
    for bad in index.each_bad_line():
        faults.report(bad.number, bad.message)
    resumed = f", of which {index.results:,} are answered in {job.output} already" if index.results else ""
    say(f"{job.input} has {index.requests:,} requests{resumed}" + f". Stale answers: {stale:,}" * bool(stale))
    return faults


def _answer(job: Job, index: Index, output: Output, faults: Faults, start_server: StartServer) -> None:
    total = index.requests + index.bad_lines
    with ExitStack() as server:
        address = server.enter_context(start_server()) if index.results < index.requests else None
        output.drop_leftovers()
        for bad in index.each_bad_line():
            output.append(bad.number, results.of_bad_line(job.model, bad))
        if address:
            with closing(Progress(index.results, total)) as progress:
                while not _send_pending(job, index, output, faults, progress, address):
                    server.close()
                    say("The server has stopped, so it is started again")
                    address = server.enter_context(start_server())
            say(progress.summary())
    try:
        output.sort()
    except Failure as failure:
        say(f"The results stay in the order in which they came, since no sorted copy could be made: {failure.why}")
    say(f"Wrote {total:,} results to {job.output}: {total - faults.count:,} answers and {faults.count:,} errors")


def _send_pending(job: Job, index: Index, output: Output, faults: Faults, progress: Progress, address: Address) -> bool:
    """False if the server was lost, and another is worth a try."""
    answers = 0
    try:
        with closing(Sender(address).send_all(index.each_pending())) as outcomes:
            for request, outcome in outcomes:
                result = results.of_outcome(job.model, request, outcome)
                output.append(request.number, result)
                progress.count(result)
                if result.error:
                    faults.report(request.number, result.error["message"])
                else:
                    answers += 1
    except ServerLost:
        if not answers:
            remedy = f"Mend the fault that its log reports above, and run this again. {job.output} keeps its answers"
            raise Failure("The server has stopped", "it answered no request after its start", remedy) from None
        return False
    return True

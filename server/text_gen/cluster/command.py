"""`python -m text_gen cluster`, which reads its job from standard input."""

import json
import sys
from pathlib import Path

from text_gen.cluster.connection import join
from text_gen.cluster.job import Life, Request, Terms
from text_gen.errors import Failure


def run() -> None:
    job = json.load(sys.stdin)
    flags = job["request"]
    request = Request(**flags.pop("ray"), **flags, working_folder=str(Path.cwd()))
    join(request.address)
    # Only now is it known that Ray is there.
    from ray.exceptions import RayError

    from text_gen.cluster import relay

    try:
        if life := job.get("life"):
            relay.live(request, Life(**life | {"terms": Terms.read(life["terms"])}))
        else:
            folder = job["check"]["run_directory"]
            relay.check(request, Path(folder) if folder else None)
    except RayError as error:
        what = f"The Ray cluster at {request.address} failed"
        raise Failure(what, str(error).strip(), "Check its head, and `ray status`") from None

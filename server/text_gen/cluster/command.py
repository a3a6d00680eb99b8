"""`python -m text_gen cluster`, which runs the check, or the shards of one replica."""

from pathlib import Path
from typing import Any

from text_gen.cluster.connection import join
from text_gen.cluster.job import ClusterRequest, Incarnation
from text_gen.errors import Failure
from text_gen.options import from_json


def run(options: dict[str, Any]) -> None:
    incarnation, run_directory = options.pop("incarnation", None), options.pop("run_directory", None)
    request = from_json(
        ClusterRequest, options | options["ray"] | {"options": options, "working_folder": str(Path.cwd())}
    )
    join(request.address)
    # Only now is it known that Ray is there.
    from ray.exceptions import RayError

    from text_gen.cluster import relay

    try:
        if incarnation:
            relay.serve(request, from_json(Incarnation, incarnation))
        else:
            relay.check(request, Path(run_directory) if run_directory else None)
    except RayError as error:
        what = f"The Ray cluster at {request.address} failed"
        raise Failure(what, str(error).strip(), "Check its head, and `ray status`") from None

"""A line of the output. Its id tells which model and which request it answers, so a job needs no other record."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from text_gen.batch.lines import BadLine, CustomId, Request

_ID_PREFIX = "batch_req_"
# How each line begins, as it is written and as a JSON tool may have written it again.
BEGINNING = f'{{"id": "{_ID_PREFIX}'.encode()
ANY_BEGINNING = re.compile(rb'\{\s*"id"\s*:\s*"' + _ID_PREFIX.encode())


@dataclass(frozen=True)
class Reply:
    status: int
    request_id: str
    body: Any


@dataclass(frozen=True)
class Result:
    id: str
    custom_id: CustomId | None
    reply: Reply | None
    error: dict[str, Any] | None

    def line(self) -> bytes:
        """In ASCII, so that no reader takes a character of the text for the end of a line."""
        reply = self.reply
        response = reply and {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        fields = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": self.error}
        return json.dumps(fields).encode()


def model_tag(model: str) -> str:
    """What the ids of all this model's results begin with."""
    return _ID_PREFIX + hashlib.sha256(model.encode(errors="surrogateescape")).hexdigest()[:8]


def result_id(model: str, digest: str) -> str:
    return model_tag(model) + digest[:24]


def of_bad_line(model: str, line: BadLine) -> Result:
    error = {"code": line.code, "message": line.message, "line": line.number}
    return Result(result_id(model, f"{line.number:024x}"), line.custom_id, None, error)


def of_outcome(model: str, request: Request, outcome: Reply | str) -> Result:
    """A text says why there was no reply."""
    own_id = result_id(model, request.digest)
    if isinstance(outcome, str):
        error = {"code": "connection_error", "message": outcome, "line": request.number}
        return Result(own_id, request.custom_id, None, error)
    if outcome.status == 200:
        return Result(own_id, request.custom_id, outcome, None)
    given = outcome.body.get("error") if isinstance(outcome.body, dict) else None
    details = given if isinstance(given, dict) else {}
    message = details.get("message") or f"The server answered {outcome.status}"
    error = {"code": details.get("code") or "server_error", "message": message, "line": request.number}
    return Result(own_id, request.custom_id, outcome, error)

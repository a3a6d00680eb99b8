"""The Python API: a thin layer over the launcher and the HTTP routes."""

from text_gen.sdk.clients import Client
from text_gen.sdk.deployments import Pipeline, client, pipeline, serve
from text_gen.sdk.errors import DeploymentNotFoundError, RequestError, StartError, UnknownArgument
from text_gen.sdk.messages import Response

__all__ = [
    "Client",
    "DeploymentNotFoundError",
    "Pipeline",
    "RequestError",
    "Response",
    "StartError",
    "UnknownArgument",
    "client",
    "pipeline",
    "serve",
]

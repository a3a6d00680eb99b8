"""The port of MII's REST gateway."""

import socket

import pytest

import text_gen as mii


def test_a_taken_gateway_port_fails_the_start_and_names_the_port(tiny, tmp_path, monkeypatch):
    """Its callers know only that port, so a server on another would leave them talking to a stranger."""
    monkeypatch.setenv("MII_CACHE_PATH", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        with pytest.raises(mii.StartError, match=f"port {port} is already in use\n.* another with restful_api_port$"):
            mii.serve(tiny, enable_restful_api=True, restful_api_port=port).terminate_server()
    with pytest.raises(mii.DeploymentNotFoundError):
        mii.client(tiny)

"""Fetching with the machine's own resolver and certificates. The router's unit tests have the guard's other cases."""

import contextlib
import ssl
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import Server
from pictures import as_file, as_url, draw
from vision_models import save_vision_model

pytestmark = pytest.mark.thorough


@contextlib.contextmanager
def https_server(folder):
    """Serves the folder as localhost, with a certificate that it writes there."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = "-subj /CN=localhost -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{command} {names}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_a_listed_host_is_fetched_from_over_tls_and_no_other_name_for_it_is(tmp_path):
    picture, model = draw(30, 20), save_vision_model(tmp_path / "model", "qwen3_vl")
    (tmp_path / "a photo.png").write_bytes(as_file(picture))
    env = {"SSL_CERT_FILE": tmp_path / "cert.pem"}
    with (
        https_server(tmp_path) as port,
        Server("--allowed-image-hosts", f"localhost:{port}", model=model, env=env) as server,
    ):

        def ask(url):
            body = {"inputs": f"![]({url})", "parameters": {"max_new_tokens": 3, "details": True}}
            return server.client.post("/generate", json=body)

        assert ask(f"https://localhost:{port}/a photo.png").raise_for_status().json() == ask(as_url(picture)).json()
        for host, why in [("localhost", "404 Not Found"), ("127.0.0.1", "not a public host")]:
            refusal = ask(f"https://{host}:{port}/absent.png")
            assert refusal.status_code == 422 and why in refusal.text

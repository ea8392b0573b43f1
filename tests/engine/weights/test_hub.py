"""Models by name, from a hub of the test's own on loopback."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.engine.api_helpers import edit_json, run_engine

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture
def hub(folder, tmp_path):
    """Serves `folder` as org/tiny, and lists the files that were asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.partition("/resolve/")
            revision, _, name = rest.partition("/")
            asked.extend([name] if name else [])
            error = None if (folder / name).is_file() else "EntryNotFound"
            error = error if revision in ("main", COMMIT) else "RevisionNotFound"
            error = error if repository == "/org/tiny" else "RepoNotFound"
            error = "Unavailable" if (folder / f"{name}.down").exists() else error
            is_plain_404 = error == "EntryNotFound" and (folder / "mirror").exists()
            body = b"" if error else (folder / name).read_bytes()
            self.send_response({None: 200, "Unavailable": 409}.get(error, 404))
            if not is_plain_404:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header(*(("X-Error-Code", error) if error else ("ETag", hashlib.sha256(body).hexdigest())))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    def generate(name, *flags, **settings):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"} | settings
        asked.clear()
        return run_engine("generate", name, "ab", "--max-tokens=6", *flags, env=env), set(asked)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield generate
        server.shutdown()


def test_a_model_is_fetched_once_and_then_needs_no_network(hub, folder):
    first, asked = hub("org/tiny")
    assert first.stdout == run_engine("generate", folder, "ab", "--max-tokens=6").stdout != ""
    assert {"config.json", "tokenizer.json", "model.safetensors"} < asked
    again, asked = hub("org/tiny")
    assert (again.stdout, asked) == (first.stdout, set())


@pytest.mark.full
def test_a_mirror_is_asked_for_a_file_that_it_lacks_only_once_a_day(hub, folder, tmp_path):
    (folder / "mirror").touch()
    first, asked = hub("org/tiny")
    assert (first.stderr, "modules.json" in asked) == ("", True)
    again, asked = hub("org/tiny")
    assert (again.stdout, asked) == (first.stdout, set())
    for record in (tmp_path / "hub").rglob(".paddock_no_exist/*"):
        os.utime(record, (0, 0))
    assert "modules.json" in hub("org/tiny")[1]


@pytest.mark.full
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_mirror_is_asked_again_for_a_file_without_which_the_model_did_not_start(hub, folder, tmp_path, name):
    """A mirror that is still copying a model lacks some of its files for a while."""
    (folder / "mirror").touch()
    (folder / name).rename(tmp_path / "held_back")
    assert name in hub("org/tiny")[0].stderr
    (tmp_path / "held_back").rename(folder / name)
    again, _ = hub("org/tiny")
    assert (again.returncode, again.stderr) == (0, "")


@pytest.mark.full
def test_a_cached_model_starts_without_importing_the_http_client(hub):
    hub("org/tiny")
    for revision in "main", COMMIT:
        again, _ = hub("org/tiny", f"--revision={revision}", PYTHONPROFILEIMPORTTIME="1")
        assert again.returncode == 0 and "huggingface_hub.constants" in again.stderr
        assert "huggingface_hub.errors" not in again.stderr and "httpx" not in again.stderr


def test_an_optional_file_that_the_hub_fails_to_serve_is_not_passed_over_in_silence(hub, folder):
    (folder / "generation_config.json.down").touch()
    assert "did not say whether org/tiny has generation_config.json" in hub("org/tiny")[0].stderr


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, folder):
    edit_json(folder / "config.json", intermediate_size=2**30, num_hidden_layers=1000)
    result, asked = hub("org/tiny")
    assert "GB of memory" in result.stderr and "model.safetensors" not in asked


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["org/absent"], {}, "org/absent is not a folder"),
        (["org/tiny", "--revision=v9"], {}, "Revision Not Found"),
        (["org/tiny"], {"HF_HUB_OFFLINE": "1"}, "offline mode is enabled"),
        (["org/tiny"], {"HF_HOME": __file__}, "HF_HOME can name another folder"),
    ],
)
def test_a_model_that_cannot_be_fetched_is_an_error(hub, arguments, settings, message):
    result, _ = hub(*arguments, **settings)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr

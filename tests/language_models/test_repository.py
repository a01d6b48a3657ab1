"""What users are told when a model cannot be had. The Hub is a mock."""

import json
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from dojoc.api import open_source
from dojoc.options import Options
from tests.cli.support import refusal


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Call it with what answers each request."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    yield lambda answer: huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(answer))
    )
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "RepoNotFound", "not found on the Hugging Face Hub: check its spelling"),
        (401, "GatedRepo", "is gated: accept its terms at https://huggingface.co/org/name"),
        (404, "EntryNotFound", "has no config.json"),
        (404, "RevisionNotFound", "no branch, tag or commit 'v2'"),
        (403, "", "gated, private or missing"),
        (404, "", "not found"),
        (503, "", "HTTP 503: try again later"),
    ],
)
def test_the_hub_refuses(hub, status, code, words):
    hub(lambda _: httpx2.Response(status, headers={"X-Error-Code": code}))
    assert words in refusal("compile", "hf:org/name@v2")


def test_no_network(hub):
    def unreachable(_request):
        raise httpx2.ConnectError("no route")

    hub(unreachable)
    message = refusal("generate", "hf:org/name", "--prompt-tokens", 4, "--new-tokens", 2)
    assert "cannot be reached (ConnectError: no route): check the network, or give a folder" in message
    assert "write hf:ORG/NAME" in refusal("compile", "hf:a/b/c")


def test_without_weights_only_the_config_is_downloaded(hub, folder):
    config, asked = (folder / "config.json").read_bytes(), set()

    def answer(request):
        asked.add(request.url.path.rpartition("/")[2])
        return httpx2.Response(200, headers={"X-Repo-Commit": "a" * 40, "ETag": '"b"'}, content=config)

    hub(answer)
    assert open_source("hf:org/name", Options(weights=False)).model.lm_head.weight.is_meta
    assert asked == {"config.json"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "lama"}, "unknown architecture 'lama' (did you mean 'llama'?)"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "needs remote code"),
        ({"model_type": "llama", "architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "needs remote code"),
        ({"hidden_size": 4}, "it has no model_type"),
        ({"model_type": "llama", "hidden_size": "wide"}, "is not valid"),
    ],
)
def test_bad_configs(config, words):
    Path("config.json").write_text(json.dumps(config))
    Path("own.py").write_text("open('ran', 'w')")
    assert words in refusal("compile", ".")
    assert not Path("ran").exists()


def test_a_config_cannot_name_a_kernel_to_download(hub, folder):
    hub(lambda request: pytest.fail(f"asked for {request.url}"))
    config = json.loads((folder / "config.json").read_text()) | {"attn_implementation": "org/kernel"}
    Path("saved.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert open_source("saved.json", Options()).model.model.config._attn_implementation == "sdpa"

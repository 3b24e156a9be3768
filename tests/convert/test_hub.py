"""The hub's own client against a hub on this machine, so that the cache is laid out as it really is."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import unquote

import checkpoint_variants as variants
import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest
from command_line import parity

import convert
from convert.checkpoint.hub import Address
from convert.formats.gguf_reader import GgufFile

OLD, NEW = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """owner/name, with a folder for each commit."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, words = self.server, unquote(self.path.partition("?")[0]).split("/")[1:]
        asks_about = words[0] == "api"
        repository, (revision, *name) = (
            (words[2:4], words[5:] or ["main"]) if asks_about else (words[:2], words[3:] or [""])
        )
        commit, name = hub.refs.get(revision, revision), "/".join(name)
        if hub.status or repository != ["owner", "name"] or commit not in hub.commits or name == hub.broken:
            return self.answer(hub.status or 403, b"{}", commit)
        folder = hub.commits[commit]
        if asks_about:
            files = [
                {"rfilename": path.relative_to(folder).as_posix()}
                for path in folder.rglob("*")
                if path.is_file()
            ]
            hub.refs |= hub.pushed  # just after the list was taken
            return self.answer(
                200, json.dumps({"id": "owner/name", "sha": commit, "siblings": files}).encode(), commit
            )
        hub.fetched.append(name)
        return self.answer(200, (folder / name).read_bytes(), commit)

    do_HEAD = do_GET

    def answer(self, status, data, commit):
        self.send_response(status)
        headers = {
            "Content-Length": len(data),
            "ETag": hashlib.sha1(data).hexdigest(),
            "X-Repo-Commit": commit,
        }
        for header in (headers | ({"X-Error-Code": "GatedRepo"} if status == 401 else {})).items():
            self.send_header(*header)
        if status == 401:
            self.send_header("X-Error-Message", "You must have access to it. Please log in.")
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = variants.build("qwen3-embedding", "sharded_safetensors", tmp_path).source
    server.commits, server.refs, server.pushed = {OLD: server.folder}, {"main": OLD}, {}
    server.fetched, server.status, server.broken = [], None, None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("GGML_PARITY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def push(hub):
    """A second commit, which pools otherwise."""
    hub.commits[NEW] = shutil.copytree(hub.folder, hub.folder.with_name("new"))
    (hub.commits[NEW] / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    return convert.open_source("auto", hub.commits[NEW]).digest()


def test_only_the_files_needed_are_fetched_and_only_once(hub):
    unneeded = (
        "pytorch_model.bin",
        "flax_model.msgpack",
        "model.fp32-00001-of-00002.safetensors",
        "model.py",
    )
    for name in unneeded:
        (hub.folder / name).touch()
    first = convert.open_source("qwen3-embedding", "owner/name")
    assert not set(unneeded) & set(hub.fetched)
    assert first.digest() == convert.open_source("auto", hub.folder).digest()
    hub.status = 403
    again = convert.open_source("auto", "owner/name")
    assert (again.label, again.commit, again.notes) == ("owner/name", OLD, [])


def test_shards_in_the_caches_shared_store_are_inside_the_model(hub, tmp_path):
    digest = convert.open_source("auto", "owner/name").digest()
    (shared := tmp_path / "hub" / "blobs" / "00").mkdir(parents=True, exist_ok=True)
    for blob in list((tmp_path / "hub" / "models--owner--name" / "blobs").iterdir()):
        blob.symlink_to(blob.rename(shared / blob.name))
    assert convert.open_source("auto", "owner/name").digest() == digest


def test_a_partly_cached_model_is_completed(hub):
    convert.open_source("auto", "owner/name").side_file("tokenizer.json").unlink()
    assert convert.open_source("auto", "owner/name").side_file("tokenizer.json")


def test_a_failed_download_is_never_taken_for_the_model(hub):
    huggingface_hub.hf_hub_download("owner/name", "model.safetensors.index.json")  # as another program might
    hub.broken = "1_Pooling/config.json"
    for hub.status in (None, None, 403):
        with pytest.raises(convert.ConvertError, match="cannot be fetched"):
            convert.open_source("auto", "owner/name")
    hub.status = hub.broken = None
    assert convert.open_source("auto", "owner/name").side_file("1_Pooling/config.json")


def test_a_model_that_another_tool_cached_opens_offline_and_says_so(hub, tmp_path):
    digest = convert.open_source("auto", "owner/name").digest()
    shutil.rmtree(tmp_path / "cache")
    hub.status = 403
    opened = convert.open_source("auto", "owner/name")
    assert opened.digest() == digest
    assert "the hub did not answer" in opened.notes[0]


def test_a_push_during_the_download_does_not_split_the_model(hub):
    push(hub)
    hub.pushed = {"main": NEW}
    assert (
        convert.open_source("auto", "owner/name").digest() == convert.open_source("auto", hub.folder).digest()
    )


def test_a_revision_is_fetched_and_a_file_leads_back_to_its_commit(hub, tmp_path):
    convert.convert("auto", "owner/name", tmp_path / "m.gguf")
    assert GgufFile(tmp_path / "m.gguf").metadata["ggml_parity.source_commit"] == OLD
    digest, hub.refs = push(hub), {"main": NEW, "v2": NEW}
    for source in ("owner/name@v2", f"owner/name@{NEW}", "https://huggingface.co/owner/name/tree/v2"):
        assert convert.open_source("auto", source).digest() == digest
    huggingface_hub.hf_hub_download("owner/name", "config.json")
    assert convert.open_source("auto", "owner/name").digest() == digest
    outcome = parity("verify", tmp_path / "m.gguf")
    assert (outcome.status, f"owner/name@{OLD}" in outcome.out) == (0, True)


def test_a_subfolder_of_a_trainers_repository_has_the_runs_tokenizer(hub, tmp_path):
    made = variants.build("qwen3-embedding", "trainer_checkpoint", tmp_path / "run")
    hub.commits[OLD] = made.folder
    for source in ("owner/name/checkpoint-500", "hf:owner/name/checkpoint-500/model.safetensors"):
        assert (
            convert.open_source("auto", source).digest() == convert.open_source("auto", made.source).digest()
        )
    assert "checkpoint-500/optimizer.pt" not in hub.fetched
    with pytest.raises(convert.ConvertError, match="has no checkpoint-9 at main"):
        convert.open_source("auto", "owner/name/checkpoint-9")


def test_an_adapter_finds_the_base_that_it_names(hub, tmp_path):
    made = variants.build("qwen3-embedding", "lora_adapter_alone", tmp_path / "tuned")
    made.edit(
        lambda config: config.update(base_model_name_or_path="owner/name", revision=OLD),
        "adapter_config.json",
    )
    opened, name = convert.open_source("auto", made.source), variants.LINEAR["qwen3-embedding"] + ".weight"
    assert f"the base is owner/name@{OLD}" in opened.notes[0]
    assert (opened.tensor(name) == convert.open_source("auto", made.clean).tensor(name)).all()


def test_the_hubs_advice_for_a_gated_model_is_kept(hub):
    hub.status = 401
    with pytest.raises(convert.ConvertError, match="Please log in"):
        convert.open_source("auto", "owner/name")


def test_a_published_model_that_cannot_be_fetched_offers_seeded_weights(hub):
    with pytest.raises(convert.ConvertError, match=r"cannot fetch Qwen/Qwen3-ASR-0\.6B.*--model seeded"):
        convert.open_source("qwen3-asr")


@pytest.mark.parametrize(
    ("text", "revision", "path"),
    [
        ("a/b/c/d@v1.0", "v1.0", "c/d"),
        ("a/b@refs/pr/3/c", "refs/pr/3", "c"),
        ("huggingface.co/a/b/", "main", ""),
        ("https://hf.co/a/b?library=transformers", "main", ""),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3/c", "refs/pr/3", "c"),
        ("https://huggingface.co/a/b/resolve/main/c/model.pt?download=true", "main", "c/model.pt"),
    ],
)
def test_each_way_to_write_an_address(text, revision, path):
    assert Address.parse(text) == Address("a/b", revision, path) == Address.parse(str(Address.parse(text)))


@pytest.mark.parametrize(
    "source",
    ["modle", "./owner/name", "a/b/../c", "owner/tiny.pt", "a/b/c.pt", "", "x" * 5000, "~nobody-here/x"],
)
def test_a_mistyped_path_is_not_looked_up(source, hub):
    with pytest.raises(convert.ConvertError, match=r"does not exist\. Pass"):
        convert.open_source("auto", source)


def test_a_path_in_an_existing_folder_is_a_hub_id_only_on_request(hub, tmp_path):
    (tmp_path / "owner").mkdir()
    with pytest.raises(convert.ConvertError, match="write hf:owner/name"):
        convert.open_source("auto", "owner/name")
    assert hub.fetched == []
    assert convert.open_source("auto", "hf:owner/name").names

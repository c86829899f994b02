"""`hf://` addresses, with a mock of the hub's download that lays files out as its cache does."""

import huggingface_hub
import numpy as np
import onnx
import pytest

import kilnc
from tests.support.models import Builder
from tests.support.systems import IS_WINDOWS, link


def external(name, location):
    tensor = onnx.numpy_helper.from_array(np.float32([0]), name)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


class Hub:
    """One repository, whose model adds a weight, a Constant and a subgraph's weight."""

    def __init__(self, cache):
        b = Builder()
        b.weights.append(external("w", "weight"))
        branch = b.subgraph([], lambda: ["inner"])
        branch.initializer.append(external("inner", "parts/inner"))
        chosen = b.If(np.array(True), then_branch=branch, else_branch=branch)
        total = b.Sum(b.input("x", (1,)), "w", b.Constant(value=external("", "constant")), chosen)
        values = {"onnx/weight": 1, "onnx/constant": 20, "onnx/parts/inner": 300}
        self.files = {name: np.float32(value).tobytes() for name, value in values.items()}
        self.files["onnx/m.onnx"] = b.model(total).SerializeToString()
        self.cache, self.requests = cache, set()
        self.snapshot = cache / "models--owner--name/snapshots/0123"

    def download(self, repository, file, *, repo_type, revision):
        revision = revision or "main"
        self.requests.add((repository, repo_type, revision))
        content, number = self.files[file], f"{list(self.files).index(file):02}"
        chain = [self.snapshot / file, self.snapshot.parents[1] / "blobs" / number]
        if file.endswith(("weight", "inner")):  # In Xet storage.
            chain.append(self.cache / "blobs" / number / "hash")
        del chain[1 if IS_WINDOWS else 3 :]  # There the hub's client makes copies.
        for path, target in zip(chain, [*chain[1:], None], strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target) if target else path.write_bytes(content)
        return str(chain[0])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)

    def exists(_, kind, repository, revision):
        """Old releases of the hub's library ask the server, even to parse an address."""
        return repository == "owner/name", None

    monkeypatch.setattr(huggingface_hub.HfFileSystem, "_repo_and_revision_exist", exists)
    return hub


@pytest.mark.parametrize(
    ("repository", "kind", "revision"),
    [
        ("owner/name", "model", "main"),
        ("owner/name@v2", "model", "v2"),
        ("models/owner/name@refs/pr/7", "model", "refs/pr/7"),
        ("datasets/owner/name@a%2Fb", "dataset", "a/b"),
    ],
)
def test_a_model_comes_with_all_its_weights(hub, repository, kind, revision):
    for source in f"hf://{repository}/onnx/m.onnx", hub.snapshot / "onnx/m.onnx":
        (y,) = kilnc.compile(source, backends=["native"]).run({"x": np.float32([4000])}).values()
        assert y.tolist() == [4321]
    assert hub.requests == {("owner/name", kind, revision)}


def test_a_link_in_the_cache_may_lead_only_to_blobs(hub):
    kilnc.compile("hf://owner/name/onnx/m.onnx")
    (other := hub.cache / "other").write_bytes(bytes(4))
    (weight := hub.snapshot / "onnx/weight").unlink()
    link(weight, other)
    with pytest.raises(kilnc.ModelError, match="outside the model's folder"):
        kilnc.compile(hub.snapshot / "onnx/m.onnx")


def test_missing_weights_are_named(hub):
    del hub.files["onnx/constant"]
    with pytest.raises(kilnc.ModelError, match="Cannot download onnx/constant, the weights of"):
        kilnc.compile("hf://owner/name/onnx/m.onnx")


@pytest.mark.parametrize("address", ["hf://", "hf://owner/name", "hf://buckets/owner/name/m.onnx"])
def test_an_address_must_name_a_file_in_a_repository(hub, address):
    with pytest.raises(kilnc.ModelError, match="should have the form"):
        kilnc.compile(address)
    assert not hub.requests

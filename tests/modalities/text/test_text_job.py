"""The owner's whole job on a tiny transformer."""

import json
import shlex
from contextlib import chdir

import onnx
import peft
import pytest
import torch
import transformers
from conftest import ROOT, secret
from onnx import TensorProto, helper
from prose import corpus, save_tiny, theirs, write_csv
from starlette.testclient import TestClient
from torch import nn
from typer.testing import CliRunner

import netmark
from netmark import NetmarkError
from netmark.cli import app
from netmark.core import catalogue, registry
from netmark.experiments.attack_data import backbone_of
from netmark.modalities.text.strings import decoded, encoded
from netmark.modalities.text.wrappers import WRAPPERS
from netmark.models.base import predict
from netmark.models.stages import Anatomy
from netmark.schemes.spreading import plan
from netmark.schemes.spreading.probes import Probes
from netmark.schemes.tiebreaking.server import application
from netmark.training import Recipe, fit, seeded

pytestmark = pytest.mark.xdist_group("text")

GUIDE = (ROOT / "docs/text.md").read_text("utf-8")
SOME = ["Close the event loop.", "Return the header of a message as a string, or None if it has none.", ""]


@pytest.fixture(scope="module", autouse=True)
def little_work():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(plan._FLOPS, "cpu", (0, 1e14))
        patch.setattr(plan, "_LEAST_PASSES", 3500)
        patch.setattr(
            catalogue, "FINE_TUNING", catalogue.FINE_TUNING | {"rate": 0.003, "batch": 64}
        )  # the tiny encoder was never pretrained
        patch.setattr("netmark.schemes.spread.Spread.budget", 5.0)  # and it has few features to carry a tilt
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory, little_work):
    """The guide's commands as they stand, on other texts and a tiny encoder."""
    home, (texts, labels) = tmp_path_factory.mktemp("text"), corpus()
    for name, held in ("train", False), ("test", True):
        rows = [row for row in range(len(texts)) if (row % 4 == 0) == held]
        write_csv(home / f"banking77/{name}.csv", *([part[row] for row in rows] for part in (texts, labels)))
    commands = GUIDE.split("```sh\n")[1].split("```")[0]
    encoder = save_tiny(home / "encoder", hidden_size=64, initializer_range=0.1)
    commands = commands.replace("sentence-transformers/all-MiniLM-L6-v2", str(encoder))
    with chdir(home), pytest.MonkeyPatch.context() as patch:
        patch.setattr("secrets.token_bytes", lambda size: secret("text")[:size])
        for line in commands.splitlines():
            result = CliRunner().invoke(app, shlex.split(line)[1:])
            assert result.exit_code == 0, (line, result.output, result.exception)
    return home


@pytest.fixture(scope="module")
def data(home):
    return netmark.load_data(home / "banking77")


@pytest.fixture(scope="module")
def key(home):
    return netmark.Key.load(home / "owner.key")


def test_the_guide_leads_to_a_folder_that_transformers_reads_and_to_evidence_in_words(home, key):
    with chdir(home):
        exec(GUIDE.split("```py\n")[1].split("```")[0], {})
    assert torch.allclose(netmark.load(home / "marked")(SOME), theirs(home / "marked", SOME), atol=1e-4)
    assert (home / "marked/tokenizer.json").read_bytes() == (home / "encoder/tokenizer.json").read_bytes()
    assert key.notes["accuracy"] > key.notes["accuracy_before"] - 0.08 > 0.3
    assert netmark.verify(home / "intents", key).outcome == "not-detected"


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        ("perplexity", {"false_alarms": 0.04}),
        ("quantise", {"bits": 5}),
        ("fine-tune", {"epochs": 2, "with_aux": False}),
    ],
)
def test_the_mark_outlasts_a_thief_whose_model_went_through_a_file(home, data, key, tmp_path, attack, options):
    aux = data.train[:20].inputs
    result = netmark.attack(home / "marked", attack, data, decoded(aux), out=tmp_path / "m.safetensors", **options)
    assert torch.equal(predict(netmark.load(tmp_path / "m.safetensors"), data.test), predict(result.model, data.test))
    assert netmark.verify(tmp_path / "m.safetensors", key).outcome == "detected"


def test_a_thief_starts_from_the_same_encoder_and_can_save_a_new_head(home, data, tmp_path):
    assert "pretrained encoder" in backbone_of(netmark.load(home / "marked")).start
    other = {"aux": decoded(data.test.inputs), "epochs": 1, "rate": 1e-3, "out": tmp_path / "new"}
    model = netmark.attack(home / "marked", "transfer", data, **other).model
    assert torch.allclose(model(SOME), theirs(tmp_path / "new", SOME), atol=1e-4)
    assert model(SOME).shape == (3, 2)


def test_an_onnx_file_finds_a_tokenizer_wherever_there_is_one(home, key, tmp_path):
    graph = onnx.load(home / "marked.onnx")
    del graph.metadata_props[:]
    for each in graph.graph.input:
        for side, length in zip(each.type.tensor_type.shape.dim, (100, 40), strict=True):
            side.dim_value = length
    onnx.save(graph, file := tmp_path / "bare.onnx")
    assert netmark.verify(file, key).outcome == "detected"
    transformers.BertTokenizer({"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3}).save_pretrained(tmp_path)
    assert netmark.verify(file, key).outcome != "detected"
    assert netmark.verify(file, key, arch=home / "encoder").outcome == "detected"


def test_an_onnx_file_may_take_strings(home, key, tmp_path):
    """This one knows the marked model's answers by heart."""
    made = Probes.of(key)
    inputs = torch.cat([made.inputs(slice(None)), key.claim["ordinary"]])
    answers = dict(zip(decoded(inputs), predict(netmark.load(home / "marked"), inputs).tolist(), strict=True))
    table = {"keys_strings": [*answers], "values_int64s": [*answers.values()], "default_int64": 0}
    node = helper.make_node("LabelEncoder", ["text"], ["label"], domain="ai.onnx.ml", **table)
    kinds = {"text": TensorProto.STRING, "label": TensorProto.INT64}
    ends = ([helper.make_tensor_value_info(name, kind, [None, 1])] for name, kind in kinds.items())
    sets = [helper.make_opsetid("ai.onnx.ml", 2), helper.make_opsetid("", 17)]
    graph = helper.make_model(helper.make_graph([node], "g", *ends), opset_imports=sets, ir_version=8)
    onnx.save(graph, tmp_path / "strings.onnx")
    assert netmark.verify(tmp_path / "strings.onnx", key).outcome == "detected"


def test_a_pipeline_comes_back_as_pipelines_that_are_traced_without_labels(home, data):
    pipeline, texts = transformers.pipeline("text-classification", str(home / "intents")), decoded(data.train.inputs)
    before = pipeline(SOME)
    copies, key = netmark.embed(pipeline, texts, recipients=["Ada", "Bo"], secret=secret("copies"))
    assert copies["Bo"](SOME) != before == pipeline(SOME)
    assert netmark.verify(copies["Bo"], key).recipients == ["Bo"]


def test_an_adapter_is_marked_alone_and_peft_reads_it(home, data, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(home / "intents")
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    peft.get_peft_model(base, lora).save_pretrained(tmp_path / "lora")
    out = {"out": tmp_path / "out", "key": tmp_path / "key", "secret": secret("lora")}
    model, _ = netmark.embed(tmp_path / "lora", data, **out)
    assert not (tmp_path / "out/model.safetensors").exists()
    reread = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert torch.allclose(model(SOME), theirs(tmp_path / "out", SOME, reread), atol=1e-4)
    assert netmark.verify(reread, tmp_path / "key").outcome == "detected"
    pruned = netmark.attack(tmp_path / "out", "prune", data, SOME[:2], rate=0.3, out=tmp_path / "pruned").model
    assert torch.allclose(pruned(SOME), netmark.load(tmp_path / "pruned")(SOME), atol=1e-4)


class Letters(nn.Module):
    """Its activations are as long as the longest text of a batch."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4096, 32, padding_idx=0), nn.Linear(32, 8)
        self.body = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Tanh(), nn.Linear(32, 32, bias=False))

    def forward(self, texts):
        rows = [[int.from_bytes(word.lower().encode()[:5]) % 4093 + 1 for word in text.split()] for text in texts]
        ids = nn.utils.rnn.pad_sequence([torch.tensor([*row, 0]) for row in rows], batch_first=True)
        return self.head(self.body(self.table(ids)).sum(1) / 4)


def test_a_module_that_takes_strings_comes_back_as_it_was_and_is_never_cut_among_its_tokens(data, tmp_path):
    with seeded(0):
        reader = WRAPPERS.fed(Letters(), data)
        fit(reader, data.train, Recipe(optimiser="adam", rate=0.02, epochs=6, smoothing=0.1))
    assert Anatomy.of(reader, encoded(["a b c", "d e f", "g h i"])).last_stage(0.3).cut is None
    out = {"out": tmp_path / "own.safetensors", "key": tmp_path / "key", "secret": secret("own")}
    model, key = netmark.embed(reader.net, data, **out)
    assert type(model) is Letters
    assert model(SOME).shape == (3, 8)
    assert [netmark.verify(each, key).outcome for each in (model, reader.net)] == ["detected", "not-detected"]
    assert netmark.verify(out["out"], key, arch=Letters()).outcome == "detected"
    with pytest.raises(NetmarkError, match="cannot take a list of strings"):
        netmark.embed(nn.Linear(3, 8), data)


@pytest.mark.parametrize(
    ("scheme", "steps", "options"), [("abstract", 100, {"size": 24}), ("uchida", 100, {"bits": 32})]
)
def test_other_schemes_mark_it_and_outlast_a_clean_up(home, data, monkeypatch, scheme, steps, options):
    recipe = Recipe(optimiser="adam", rate=0.005, batch=16)
    monkeypatch.setattr("netmark.schemes.common.base.tuning_recipe", lambda *_: recipe.lasting(1))
    monkeypatch.setattr(registry.find("schemes", scheme), "steps", steps)
    model, key = netmark.embed(home / "intents", data, scheme, budget=12, **options)
    tidied = netmark.attack(model, "clean-up", data, SOME[:2], step="punctuation").model
    assert [netmark.verify(each, key).outcome for each in (tidied, home / "intents")] == ["detected", "not-detected"]


def test_a_client_who_steals_from_the_server_into_tfidf_is_named(home, data, tmp_path):
    model = netmark.load(home / "intents")
    served, key = netmark.embed(model, data, "ties", budget=1.5, secret=secret("ties"))
    assert served(SOME).shape == (3, 8)
    client = TestClient(application(model, netmark.TieBreaker(key, tmp_path), "X-Client", False))
    queries = [*dict.fromkeys(decoded(data.test.inputs) + decoded(key.modality.stand_in(data.test[:45])))][:1000]
    reply = client.post("/", json={"instances": queries}, headers={"X-Client": "Eve"}).json()
    labels = [each["label"] for each in reply["predictions"]]
    assert client.post("/", content=queries[0], headers={"X-Client": "Eve"}).json() == {"label": labels[0]}
    assert client.post("/", json={"instances": [1]}).status_code == 400
    student = netmark.train("tfidf", (queries, labels), out=tmp_path / "student.safetensors", settings={"batch": 400})
    assert netmark.verify(tmp_path / "student.safetensors", key, record=tmp_path).recipients == ["Eve"]
    assert netmark.verify(model, key, record=tmp_path).outcome == "not-detected"
    assert student(SOME).shape == (3, 8)


def test_a_study_plans_and_times_an_encoder(home, tmp_path):
    archs = json.dumps([f"pretrained:{home / 'encoder'}", "tfidf"])
    (file := home / "study.toml").write_text(f'data = "banking77"\narchs = {archs}\nschemes = "spread"\n')
    summary = netmark.study(file, tmp_path, dry_run=True)
    assert (summary.models, summary.estimated_seconds > 0) == (2, True)

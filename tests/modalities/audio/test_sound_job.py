"""The owner's whole job on synthetic vowels."""

import base64
import io
import shlex
from contextlib import chdir

import onnx
import pytest
import soundfile
import torch
import transformers
from conftest import ROOT, secret
from serving import Answer, serve  # noqa: F401
from starlette.testclient import TestClient
from torch import nn
from typer.testing import CliRunner
from voices import RATE, vowels, write

import netmark
from netmark import NetmarkError
from netmark.cli import app
from netmark.core.samples import floats
from netmark.modalities.audio import coding, sounds
from netmark.modalities.audio.architectures import LogMel
from netmark.modalities.audio.catalogue import ARCHS
from netmark.modalities.audio.forms import SoundForms
from netmark.models.base import predict, run
from netmark.models.formats.onnx import session_of
from netmark.schemes.spreading import plan
from netmark.schemes.tiebreaking.server import application
from netmark.training import seeded

pytestmark = pytest.mark.xdist_group("sound")

GUIDE = (ROOT / "docs/sound.md").read_text("utf-8")
LISTING, VERIFYING = (block.split("```")[0] for block in GUIDE.split("```py\n")[1:])


@pytest.fixture(scope="module", autouse=True)
def little_work():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(plan._FLOPS, "cpu", (0, 1e14))
        patch.setitem(ARCHS["mel-cnn"].recipes["fast"], "min_steps", 0)
        patch.setattr("netmark.schemes.spread.Spread.budget", 3.0)  # there are few clips to measure it on
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory, little_work):
    """The guide as it stands, on other recordings."""
    home = tmp_path_factory.mktemp("sound")
    for number, (clip, label) in enumerate(zip(*vowels(420), strict=True)):
        write(home / f"recordings/{label}_voice_{number}.wav", clip)
    with chdir(home), pytest.MonkeyPatch.context() as patch:
        patch.setattr("secrets.token_bytes", lambda size: secret("sound")[:size])
        exec(LISTING, {})
        for line in GUIDE.split("```sh\n")[1].split("```")[0].splitlines():
            result = CliRunner().invoke(app, shlex.split(line)[1:])
            assert result.exit_code == 0, (line, result.output, result.exception)
    return home


@pytest.fixture(scope="module")
def data(home):
    return netmark.load_data(home / "spoken.csv")


@pytest.fixture(scope="module")
def key(home):
    return netmark.Key.load(home / "owner.key")


@pytest.fixture(scope="module")
def model(home):
    return netmark.load(home / "marked.safetensors")


def test_the_guide_marks_the_model_and_spares_the_original(home, model, key):
    with chdir(home):
        exec(VERIFYING, {})
    unseen = vowels(600, seed=1)
    assert netmark.accuracy(model, unseen) > netmark.accuracy(home / "model.safetensors", unseen) - 0.05 > 0.8
    assert netmark.verify(home / "model.safetensors", key).outcome == "not-detected"


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        ("degrade", {"transform": "resample", "amount": 0.75, "repair": 2}),
        ("degrade", {"transform": "trim", "amount": 25}),
        ("prune", {"rate": 0.3}),
        ("quantise", {"bits": 5}),
        ("fine-tune", {"epochs": 2, "with_aux": False}),
    ],
)
def test_the_mark_outlasts_a_thief_whose_model_went_through_a_file(model, data, key, tmp_path, attack, options):
    result = netmark.attack(model, attack, data, data.test.inputs, out=tmp_path / "m.safetensors", **options)
    assert torch.equal(predict(netmark.load(tmp_path / "m.safetensors"), data.test), predict(result.model, data.test))
    assert netmark.verify(tmp_path / "m.safetensors", key).outcome == "detected"


def test_a_thief_steals_into_the_other_family(model, data):
    stolen = netmark.attack(model, "steal", data, arch="wave-cnn", epochs=8, pretrain=2)
    assert (stolen.model.spec.arch, stolen.accuracy > 0.4) == ("wave-cnn", True)


def test_a_server_that_takes_only_flac_at_16_khz_is_found_out(model, key, serve, tmp_path):  # noqa: F811
    lengths = []

    def respond(request):
        files = [base64.b64decode(text) for text in request.json()["clips"]]
        clips = [soundfile.read(io.BytesIO(file), dtype="float32") for file in files]
        if files[0][:4] != b"fLaC" or clips[0][1] != 16_000:
            return Answer({"error": "unsupported"}, 400)
        lengths.extend(len(clip) for clip, _ in clips)
        return predict(model, key.modality.internal(clips, key.shape, key.details)).tolist()

    endpoint = netmark.Endpoint(url=serve(respond).url, body={"clips": "{{inputs}}"})
    verdict = netmark.verify(endpoint, key, evidence=tmp_path / "evidence")
    assert verdict.outcome == "detected" and "FLAC files, at 16,000 Hz" in verdict.details["alignment"]
    assert min(lengths) < 0.7 * 2 * key.shape[1]
    assert netmark.recheck(tmp_path / "evidence").log10_p == verdict.log10_p


class Flat(nn.Module):
    """Of the user's own: it takes (N, T) at 16 kHz, and has a front end before a network for spectrograms."""

    sampling_rate = 16_000

    def __init__(self, net):
        super().__init__()
        self.front, self.net = LogMel(RATE), net

    def forward(self, waveforms):
        _, _ = waveforms.shape
        return self.net(self.front(waveforms[:, ::2]))


def test_a_module_of_the_users_gets_its_own_rate_and_goes_out_as_it_came(home, tmp_path):
    own = Flat(netmark.load(home / "model.safetensors").net[1:])
    out = {"key": tmp_path / "key", "secret": secret("own"), "out": tmp_path / "copies"}
    copies, key = netmark.embed(own, home / "recordings", twins=0, recipients=["Ada", "Bo"], **out)
    assert (type(copies["Bo"]), key.details["rate"]) == (Flat, 16_000)
    assert netmark.verify(next(out["out"].glob("*Ada*")), key, arch=own).recipients == ["Ada"]
    netmark.export(copies["Bo"], tmp_path / "own.onnx")
    assert netmark.verify(tmp_path / "own.onnx", key).recipients == ["Bo"]
    with pytest.raises(NetmarkError, match="front end"):
        netmark.embed(own.net, home / "spoken.csv")


@pytest.mark.parametrize(("scheme", "options"), [("abstract", {"size": 24}), ("uchida", {"bits": 48})])
def test_schemes_for_any_input_mark_it(home, data, scheme, options, monkeypatch):
    monkeypatch.setattr(
        "netmark.schemes.common.base.tuning_recipe", lambda *_: netmark.training.Recipe(rate=0.005, batch=32)
    )
    monkeypatch.setattr(netmark.core.registry.find("schemes", scheme), "steps", 100)
    marked, key = netmark.embed(original := home / "model.safetensors", data, scheme, budget=9, **options)
    assert [netmark.verify(each, key).outcome for each in (marked, original)] == ["detected", "not-detected"]


def test_ties_are_served_to_files_and_arrays_and_name_the_client(home, data, tmp_path):
    original = netmark.load(home / "model.safetensors")
    _, key = netmark.embed(original, data, "ties", budget=2)
    client = TestClient(application(original, netmark.TieBreaker(key, tmp_path), "X-Client", False))
    clip = sounds.unpadded(floats(data.train[:1].inputs))[0]
    upload = coding.encoded(coding.resampled(clip, RATE, 44_100), 44_100, "FLAC")
    assert client.post("/", content=upload).json() == {"label": data.classes[predict(original, data.train[:1])]}
    assert "Cannot read the clip" in client.post("/", content=b"junk").json()["error"]

    def api(waveforms):
        reply = client.post("/", json={"instances": [each.tolist() for each in waveforms]}, headers={"X-Client": "Eve"})
        return [answer["label"] for answer in reply.json()["predictions"]]

    inputs = data.train.inputs
    api(sounds.unpadded(floats(sounds.blended(inputs, inputs.roll(100, 0), torch.full((len(inputs),), 128)))))
    assert netmark.verify(api, key, record=tmp_path).recipients == ["Eve"]


SMALL = {"num_labels": 6, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 16}
CONVOLUTIONS = {
    "conv_dim": (16, 16),
    "conv_kernel": (40, 8),
    "conv_stride": (20, 8),
    "num_conv_pos_embedding_groups": 2,
}
FAMILIES = {
    "Wav2Vec2": (SMALL | CONVOLUTIONS | {"num_conv_pos_embeddings": 4, "classifier_proj_size": 16}, {}),
    "AST": (SMALL | {"max_length": 26, "num_mel_bins": 16}, {"max_length": 26, "num_mel_bins": 16}),
    "Whisper": (
        {"num_labels": 6, "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "max_source_positions": 50},
        {"chunk_length": 1},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_answer_a_padded_batch_as_they_answer_each_clip_alone(family, data, key, tmp_path):
    config, settings = FAMILIES[family]
    with seeded(0):
        kind = transformers.AutoModelForAudioClassification
        net = kind.from_config(getattr(transformers, f"{family}Config")(**config)).eval()
    extractor = getattr(transformers, f"{family}FeatureExtractor")(**settings)
    net.save_pretrained(tmp_path / "in"), extractor.save_pretrained(tmp_path / "in")
    netmark.save(loaded := netmark.load(tmp_path / "in"), tmp_path / "out")
    clips = floats(coding.conformed(stored := data.test[:5].inputs, RATE, 16_000))
    with torch.no_grad():
        again, features = (
            kind.from_pretrained(tmp_path / "out"),
            transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out"),
        )
        alone = torch.cat(
            [
                again(**features(clip, sampling_rate=16_000, return_tensors="pt")).logits
                for clip in sounds.unpadded(clips)
            ]
        )
    tolerance = 0.02 * float(alone.std(0).mean())
    assert (run(loaded, clips) - alone).abs().max() < tolerance
    assert SoundForms().described(key, loaded.spec)[0].rate == 16_000

    netmark.export(loaded, file := tmp_path / "out/model.onnx")
    session = session_of(file)
    feed = SoundForms().feed(key, session.get_inputs(), file, {}, netmark.models.description.Description())
    exported = [torch.from_numpy(session.run(None, feed(part))[0]) for part in stored.split(feed.batch or 5)]
    assert (torch.cat(exported) - alone).abs().max() < tolerance
    assert "FeatureExtractor" in onnx.load(file).metadata_props[0].value


def test_a_hostile_extractor_is_refused(tmp_path):
    transformers.ASTForAudioClassification(transformers.ASTConfig(**FAMILIES["AST"][0])).save_pretrained(tmp_path)
    settings = '{"feature_extractor_type": "ASTFeatureExtractor", "max_length": 1000000000}'
    (tmp_path / "preprocessor_config.json").write_text(settings)
    with pytest.raises(NetmarkError, match="read the preprocessing"):
        netmark.load(tmp_path)

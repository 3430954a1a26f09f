"""timm and Transformers models, checked against those libraries."""

import copy
import json

import pytest
import safetensors.torch
import timm
import torch
import transformers
from foreign import NAMES, PHOTOS, changed, edit, resnet, same, timm_folder, transformers_folder, vit
from PIL import Image
from torchvision import transforms

import netmark
from netmark import NetmarkError
from netmark.modalities.image.guards import Dither
from netmark.models import formats
from netmark.models.formats import weights

pytestmark = pytest.mark.xdist_group("foreign")

STATED = {"size": 32, "resize": 37, "interpolation": "bicubic", "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7]}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """One landscape and one portrait photo, as two classes."""
    folder = tmp_path_factory.mktemp("photos")
    pictures = [Image.open(PHOTOS[0]), Image.open(PHOTOS[1]).transpose(Image.Transpose.ROTATE_90)]
    for split in ("train", "test"):
        for number, picture in enumerate(pictures):
            (folder / split / str(number)).mkdir(parents=True)
            picture.save(folder / split / str(number) / "photo.png", compress_level=0)
    return folder, pictures


def fed(model, photos):
    """The photos as netmark decodes them, and what the network then sees."""
    train = netmark.load_data(photos[0], model.spec.shape, model.spec.framing).train
    pixels = train.inputs[train.labels.argsort()] / 255
    return pixels, (pixels - model.mean) / model.std


def by_timm(folder, photos):
    net = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    return net, torch.stack([transform(picture) for picture in photos[1]])


def by_transformers(folder, photos, backend="pil"):
    net = transformers.AutoModelForImageClassification.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend=backend)
    return net, processor(photos[1], return_tensors="pt").pixel_values


def levels(model, ours, theirs):
    """The largest difference, in steps of an 8-bit pixel."""
    return float(((ours - theirs) * model.std).abs().max() * 255)


@pytest.mark.parametrize(
    "settings",
    [
        {"crop_pct": 0.875, "interpolation": "bicubic"},
        {"crop_pct": 0.95, "interpolation": "bilinear", "mean": [0.1, 0.2, 0.3]},
        {"crop_pct": 0.9, "crop_mode": "squash", "input_size": [3, 40, 64]},
    ],
)
def test_timm_alone_loads_the_copy_and_feeds_it_as_we_do(tmp_path, photos, settings):
    timm_folder(tmp_path / "in", **settings)
    model = changed(copy.deepcopy(netmark.load(tmp_path / "in")))
    netmark.save(model, tmp_path / "out")
    (net, theirs), (pixels, ours) = by_timm(tmp_path / "out", photos), fed(model, photos)
    assert levels(model, ours, theirs) < 0.01
    assert same(model(pixels), net(theirs))
    assert tuple(net.pretrained_cfg["label_names"]) == model.spec.classes == NAMES
    assert formats.load(tmp_path / "out", arch=model).spec == model.spec
    assert formats.suffix(model) == ""


@pytest.mark.parametrize(
    ("make", "kind", "settings"),
    [
        (vit, "ViT", {"size": {"height": 32, "width": 32}}),
        (vit, "DeiT", {"size": {"height": 41, "width": 41}, "crop_size": {"height": 32, "width": 32}}),
        (resnet, "ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.9}),
        (resnet, "ConvNext", {"size": {"shortest_edge": 384}}),
        (resnet, "Levit", {}),
        (resnet, "EfficientNet", {"size": {"height": 40, "width": 64}}),
        (resnet, "Bit", {"do_normalize": False, "do_rescale": False}),
    ],
)
def test_transformers_alone_loads_the_copy_and_feeds_it_as_we_do(tmp_path, photos, make, kind, settings):
    transformers_folder(tmp_path / "in", make(), getattr(transformers, f"{kind}ImageProcessor")(**settings))
    model = changed(copy.deepcopy(netmark.load(tmp_path / "in")))
    netmark.save(model, tmp_path / "out")
    (net, theirs), (pixels, ours) = by_transformers(tmp_path / "out", photos), fed(model, photos)
    assert levels(model, ours, theirs) < 0.05
    resized_by_torch = by_transformers(tmp_path / "out", photos, "torchvision")[1]
    assert ((ours - resized_by_torch) * model.std).abs().mean() * 255 < 0.5
    assert same(model(pixels), net(ours).logits)
    assert model.spec.classes == (NAMES if make is vit else ("0", "1", "2"))
    assert net.config.id2label[1] == (NAMES[1] if make is vit else "LABEL_1")
    names = [safetensors.torch.load_file(tmp_path / side / "model.safetensors").keys() for side in ("in", "out")]
    assert names[0] == names[1]


def test_a_description_frames_photos_as_torchvision_does(photos):
    model = netmark.load(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 2)), arch=STATED)
    steps = [transforms.Resize(37, Image.BICUBIC), transforms.CenterCrop(32), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(STATED["mean"], STATED["std"])])
    assert levels(model, fed(model, photos)[1], torch.stack([transform(photo) for photo in photos[1]])) < 0.01


@pytest.mark.parametrize(("write", "read"), [(timm_folder, by_timm), (transformers_folder, by_transformers)])
def test_what_the_user_states_reaches_the_saved_folder(tmp_path, photos, write, read):
    write(tmp_path / "in")
    model = netmark.load(tmp_path / "in", arch=STATED | {"classes": ["a", "b", "c"]})
    netmark.save(model, tmp_path / "out")
    assert levels(model, fed(model, photos)[1], read(tmp_path / "out", photos)[1]) < 0.05
    again = netmark.load(tmp_path / "out").spec
    assert (again.classes, again.framing) == (("a", "b", "c"), model.spec.framing)
    assert again.mean == pytest.approx(STATED["mean"], abs=1e-5)


@pytest.mark.parametrize("write", [timm_folder, transformers_folder])
def test_a_guarded_or_single_file_copy_needs_no_folder(tmp_path, write):
    write(tmp_path / "in")
    model = changed(netmark.load(tmp_path / "in"))
    pixels, guarded = torch.rand(2, *model.spec.shape), Dither(model, 0.5)
    netmark.save(guarded, tmp_path / "guarded")
    assert same(netmark.load(tmp_path / "guarded")(pixels), guarded(pixels))
    netmark.save(model, tmp_path / "one.safetensors")
    netmark.save(netmark.load(tmp_path / "one.safetensors"), tmp_path / "back")
    assert (tmp_path / "one.safetensors").is_file() and (tmp_path / "back" / "config.json").is_file()
    assert same(netmark.load(tmp_path / "back")(pixels), model(pixels))


def test_absent_names_are_not_imagenet_s_and_gaps_keep_their_place(tmp_path):
    timm_folder(tmp_path / "a", names=None, classes=1000)
    timm_folder(tmp_path / "b", names={2: "last", 0: "first"})
    assert netmark.load(tmp_path / "a").spec.classes[:2] == ("0", "1")
    assert netmark.load(tmp_path / "b").spec.classes == ("first", "1", "last")


def test_shards_and_half_precision(tmp_path):
    net = transformers_folder(tmp_path, vit().half(), max_shard_size="3KB").float()
    pixels = torch.rand(2, 3, 32, 32)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert same(netmark.load(tmp_path)(pixels), net(2 * pixels - 1).logits)
    edit(tmp_path / "model.safetensors.index.json", lambda index: index["weight_map"].update(x="../other.safetensors"))
    with pytest.raises(NetmarkError, match="not a file in"):
        netmark.load(tmp_path)


@pytest.mark.parametrize(
    ("write", "file", "fields", "cause"),
    [
        (timm_folder, "config", {"num_classes": 5, "model_args": {}}, "of another shape, such as fc"),
        (timm_folder, "config", {"num_classes": 0, "model_args": {}}, "unused, such as fc"),
        (timm_folder, "config", {"label_names": ["a", "b"]}, "3 outputs, but 2 class names"),
        (timm_folder, "config", {"architecture": "local-dir:elsewhere"}, "no architecture"),
        (timm_folder, "config", {"model_args": {"checkpoint_path": "other.pt"}}, "controls loading"),
        (timm_folder, "config", {"pretrained_cfg": {"input_size": [3, 50000, 50000]}}, "4096"),
        (transformers_folder, "preprocessor_config", {"size": 48}, "Cannot run the model"),
        (timm_folder, "config", {"pretrained_cfg": 7}, "Cannot load"),
        (transformers_folder, "config", {"problem_type": "regression"}, "needs a classifier"),
        (transformers_folder, "config", {"id2label": {"0": "a", "1": "b"}}, "of another shape, such as classifier"),
        (transformers_folder, "config", {"auto_map": {"AutoModel": "code.Net"}}, "its own code"),
        (transformers_folder, "config", {"model_type": "bert"}, "no such classifier"),
        (transformers_folder, "preprocessor_config", {"image_processor_type": "pipeline"}, "not the processor"),
        (transformers_folder, "preprocessor_config", {"image_processor_type": "MobileViTImageProcessor"}, "does more"),
    ],
)
def test_a_folder_that_cannot_be_taken_as_it_is_is_refused(tmp_path, write, file, fields, cause):
    write(tmp_path)
    edit(tmp_path / f"{file}.json", lambda config: config.update(fields))
    with pytest.raises(NetmarkError, match=cause):
        netmark.load(tmp_path)


def test_a_config_chooses_no_code_and_no_other_file(tmp_path):
    transformers_folder(tmp_path)
    pointers = {"attn_implementation": "absent", "transformers_weights": "absent.safetensors", "return_dict": False}
    edit(tmp_path / "config.json", lambda config: config.update(pointers))
    assert netmark.load(tmp_path)(torch.rand(1, 3, 32, 32)).shape == (1, 3)


def test_a_backbone_gets_no_random_head_and_a_lost_processor_no_guess(tmp_path):
    transformers_folder(tmp_path, vit().vit)
    backbone = netmark.load(tmp_path)
    assert backbone(torch.rand(1, 3, 32, 32)).shape == (1, backbone.net.config.hidden_size)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(NetmarkError, match="does not record its preprocessing"):
        netmark.load(tmp_path)


def test_modules_are_wrapped_from_their_own_configuration(tmp_path, photos):
    net = timm.create_model("test_resnet")
    net.fc = torch.nn.Linear(net.fc.in_features, 3)
    model = netmark.load(net, arch=STATED)
    assert net.training and model.net is net
    netmark.save(model, tmp_path / "timm")
    reloaded, inputs = by_timm(tmp_path / "timm", photos)
    assert same(reloaded(inputs), model.eval()(fed(model, photos)[0]))

    transformers_folder(tmp_path / "vit")
    net = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "vit")
    model, pixels = formats.as_model(net), torch.rand(2, 3, 32, 32)
    assert same(model(pixels), net(2 * pixels - 1).logits)
    netmark.save(model, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["id2label"]["0"] == "zebra"


def test_a_module_with_changed_layers_is_not_saved_as_a_folder_that_nothing_can_load(tmp_path):
    net = timm.create_model("test_resnet").eval()
    net.fc = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(net.fc.in_features, 3))
    model = netmark.load(net)
    netmark.save(model, tmp_path / "m")
    pixels = torch.rand(1, *model.spec.shape)
    assert (tmp_path / "m").is_file()
    assert same(netmark.load(tmp_path / "m", arch=net)(pixels), model(pixels))


def test_a_hub_name_gives_the_model_that_timm_gives(tmp_path, photos):
    model = netmark.load("timm/resnet18.a1_in1k")
    netmark.save(model, tmp_path / "out")
    net, theirs = by_timm(tmp_path / "out", photos)
    logits = model(fed(model, photos)[0])
    assert same(logits, net(theirs))
    assert same(logits, timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()(theirs))


@pytest.mark.parametrize("name", ["absent", "models/absent", "modles/best.pt", "./a/b", "a/b/c", "/absent/model"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(NetmarkError, match="no model file or folder"):
        weights.find(name)
    assert weights.find("hf-hub:models/absent").name == "models/absent"

"""Each model answers as its own library has it, and goes out as it came in."""

import json

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from prose import corpus, save_tiny, theirs, vocabulary
from tokenizers import ByteLevelBPETokenizer

import netmark
from netmark import NetmarkError
from netmark.modalities.text.strings import encoded
from netmark.modalities.text.tokenizer import Tokenizer
from netmark.models.formats.weights import Folder
from netmark.models.stages import Anatomy

pytestmark = pytest.mark.xdist_group("text-models")

TEXTS = [*corpus()[0][::200], "", "Naïve CAFÉ, 你好!", "word " * 30]


def round_trips(model, folder):
    for name in "copy", "copy.safetensors":
        netmark.save(model, folder / name)
        again = netmark.load(folder / name)
        assert again.spec.classes == model.spec.classes
        assert torch.equal(again(TEXTS), model(TEXTS))
    return folder / "copy"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("DistilBert", {"hidden_dim": 32}),
        ("Roberta", {"num_labels": 3}),
        ("GPT2", {"num_labels": 1}),
        ("XLNet", {"d_head": 16, "d_inner": 32}),
    ],
)
def test_a_classifier_answers_in_groups_as_it_does_one_by_one_and_is_never_cut(family, changes, tmp_path):
    folder = save_tiny(tmp_path / "model", f"{family}ForSequenceClassification", initializer_range=0.3, **changes)
    model = netmark.load(folder)
    assert torch.allclose(model(TEXTS), theirs(folder, TEXTS), atol=1e-4)
    assert Anatomy.of(model, encoded(["close the file", "open the file", "read the file"])).last_stage(0.3).cut is None
    round_trips(model, tmp_path)


def test_a_text_is_cut_to_what_the_network_takes(tmp_path):
    model = netmark.load(save_tiny(tmp_path, "BertForSequenceClassification", max_position_embeddings=16))
    assert torch.equal(model(["file " * 14]), model(["file " * 99]))


@pytest.mark.parametrize("kind", ["Bert", "Roberta"])
def test_the_files_before_tokenizer_json_give_the_same_tokens(kind, tmp_path):
    if kind == "Bert":
        (tmp_path / "vocab.txt").write_text("\n".join(vocabulary()) + "\n")
    else:
        pieces = ByteLevelBPETokenizer()
        pieces.train_from_iterator(TEXTS, 400, 1, False, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        pieces.save_model(str(tmp_path))
    wanted = getattr(transformers, f"{kind}Tokenizer").from_pretrained(tmp_path)(TEXTS, padding=True)
    assert Tokenizer.beside(Folder(str(tmp_path)))(TEXTS)["input_ids"].tolist() == wanted["input_ids"]


def test_an_adapter_brings_a_head_for_a_bare_encoder(tmp_path):
    base = save_tiny(tmp_path / "base", "BertForPreTraining")
    net = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    net = peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    net.save_pretrained(tmp_path / "lora")
    model = netmark.load(tmp_path / "lora")
    assert torch.allclose(model(TEXTS), theirs(base, TEXTS, net), atol=1e-5)
    assert (round_trips(model, tmp_path) / "adapter_model.safetensors").exists()


def sentence_folder(folder, *kinds):
    save_tiny(folder)
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", "Pooling", *kinds])
    ]
    dense = {"in_features": 32, "out_features": 3, "activation_function": "torch.nn.modules.linear.Identity"}
    files = {"modules.json": modules, "sentence_bert_config.json": {"max_seq_length": 20}}
    files |= {"1_Pooling/config.json": {"pooling_mode_mean_tokens": True}, "3_Dense/config.json": dense}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    weights = {"linear.weight": torch.arange(96.0).view(3, 32).sin(), "linear.bias": torch.ones(3)}
    safetensors.torch.save_file(weights, folder / "3_Dense/model.safetensors")
    return weights.values()


@pytest.mark.parametrize("has_head", [True, False])
def test_a_sentence_encoder_with_a_head_or_without(has_head, tmp_path):
    head = sentence_folder(folder := tmp_path / "model", "Normalize", *["Dense"] * has_head)
    encoder, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    tokens = (tokenizer(text, truncation=True, max_length=20, return_tensors="pt") for text in TEXTS)
    embeddings = F.normalize(torch.cat([encoder(**each).last_hidden_state.mean(1) for each in tokens]))
    model = netmark.load(folder)
    assert torch.allclose(model(TEXTS), F.linear(embeddings, *head) if has_head else embeddings, atol=1e-4)
    assert len(model.spec.classes) == 3 * has_head
    copy = round_trips(model, tmp_path)
    for name in "modules.json", "1_Pooling/config.json", "sentence_bert_config.json":
        assert json.loads((copy / name).read_text()) == json.loads((folder / name).read_text())


def test_folders_that_cannot_be_followed_are_named(tmp_path):
    sentence_folder(tmp_path / "odd", "LSTM")
    with pytest.raises(NetmarkError, match="type LSTM"):
        netmark.load(tmp_path / "odd")
    (tmp_path / "odd/modules.json").write_text(json.dumps([{}, {"path": "../elsewhere"}]))
    with pytest.raises(NetmarkError, match="no folder inside"):
        netmark.load(tmp_path / "odd")
    for file in save_tiny(tmp_path / "bare", "BertForSequenceClassification").glob("tok*"):
        file.unlink()
    with pytest.raises(NetmarkError, match=r"no tokenizer\.json beside it"):
        netmark.load(tmp_path / "bare")

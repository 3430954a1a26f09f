"""Sentences that people wrote, from the docstrings of Python's own library, and tiny networks that read them."""

import csv
import re
import sysconfig
from collections import Counter
from functools import cache
from pathlib import Path

import torch
import transformers

TOPICS = {
    "asyncio": ["asyncio/*.py"],
    "email": ["email/*.py"],
    "logging": ["logging/*.py"],
    "numbers": ["_pydecimal.py", "fractions.py", "statistics.py"],
    "tests": ["unittest/*.py", "doctest.py"],
    "web": ["http/*.py", "urllib/*.py"],
    "files": ["shutil.py", "tarfile.py", "pathlib*.py", "os.py", "_pyio.py", "tempfile.py"],
    "xml": ["xml/*/*.py"],
}


@cache
def corpus():
    """Up to 220 sentences for each topic, with their labels."""
    home, found = Path(sysconfig.get_path("stdlib")), {}
    for topic, patterns in TOPICS.items():
        source = " ".join(file.read_text("utf-8") for pattern in patterns for file in sorted(home.glob(pattern)))
        prose = " ".join(" ".join(re.findall(r'"""(.*?)"""', source, re.S)).split())
        sentences = re.findall(r"(?<=\. )[A-Z][\w ,'-]{30,90}\.(?= )", prose)
        found |= dict.fromkeys([each for each in dict.fromkeys(sentences) if each not in found][:220], topic)
    return [*found], [*found.values()]


def write_csv(path, texts, labels, header=("text", "label"), **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *zip(texts, labels, strict=True)])
    return path


def vocabulary():
    counts = Counter(word for text in corpus()[0] for word in re.findall(r"[a-z]+", text.lower()))
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,'-_?", *letters, *(f"##{each}" for each in letters)]
    return [*dict.fromkeys([*pieces, *(word for word, _ in counts.most_common(2000))])]


def save_tiny(folder, kind="BertModel", **changes):
    """An untrained network with its tokenizer."""
    words, network = vocabulary(), getattr(transformers, kind)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = network.config_class(vocab_size=len(words), pad_token_id=0, **sizes | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network(config).save_pretrained(folder)
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def theirs(folder, texts, net=None):
    """The logits by Transformers alone, for each text by itself."""
    net = net or transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        tokens = (tokenizer(text, return_tensors="pt", return_token_type_ids=False, truncation=True) for text in texts)
        return torch.cat([net.eval()(**each).logits for each in tokens])

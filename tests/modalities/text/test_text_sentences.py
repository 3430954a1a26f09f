import hashlib

import pytest
import torch
from conftest import secret
from hypothesis import given
from hypothesis import strategies as st
from prose import corpus
from torch import nn

from netmark import Key
from netmark.core.modality import MOVES
from netmark.core.samples import floats
from netmark.modalities.text import sentences
from netmark.modalities.text.guards import PerplexityFilter, Tidying, dictionary
from netmark.modalities.text.modality import MODALITY as TEXT
from netmark.modalities.text.strings import BYTES, SHAPE, decoded, encoded
from netmark.schemes.spreading import probes
from netmark.training import seeded

pytestmark = pytest.mark.quick

FEW = [
    "Why was my card declined at the shop?",
    "I lost my card on the train. Can you send me a new one before Friday, please?",
    "Où est mon colis ? Il n'est pas arrivé.",
    "我的卡在哪里\uff1f",
    "",
    "It was long. " * 40,
]
anything = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=2, max_size=5)


def key_of(texts):
    return Key("abstract", {}, ("a", "b"), SHAPE, secret(0)).claiming(ordinary=encoded(texts))


def test_what_a_key_replays_never_changes():
    key = key_of(FEW)
    made = probes.made(TEXT, encoded(FEW), probes.seeds(key.stream, len(FEW), 300))
    made = torch.cat([made, TEXT.made_up(key.stream, 20, key), TEXT.noise(key.stream, 20, key)])
    assert decoded(made[: len(FEW)]) == FEW
    assert hashlib.sha256(made.numpy().tobytes()).hexdigest()[:16] == "752f07104cc20969"


def test_a_splice_turns_at_a_shared_word_or_says_both():
    assert (
        sentences.blended("I am waiting for my card", "Is my refund late?", 128) == "I am waiting for my refund late?"
    )
    assert sentences.blended("Where is it", "Call me", 128) == "Where is it, Call me"


@given(anything, st.integers(0, MOVES - 1), st.integers(0, 256))
def test_any_strings_survive_storing_and_packing_and_can_be_changed(texts, move, share):
    stored, count = encoded(texts), len(texts)
    assert decoded(floats(stored)) == texts
    assert torch.equal(TEXT.unpacked(TEXT.packed(stored, 10**6), SHAPE, count), stored)
    assert torch.equal(TEXT.blended(stored, stored.flip(0), torch.full((count,), 256)), stored)
    moved = TEXT.moved(stored, torch.full((count,), move))
    made = TEXT.blended(moved, stored.flip(0), torch.full((count,), share)), TEXT.cropped(TEXT.varied(floats(stored)))
    assert {each.shape for each in made} == {stored.shape}
    assert TEXT.sketch(stored).isfinite().all()


def test_a_long_text_is_cut_between_characters():
    assert decoded(encoded(["a" + "é" * BYTES])) == ["a" + "é" * (BYTES // 2 - 1)]


@pytest.mark.parametrize("content", [b"a\0b\0c\0", b"a\0b", b"a" * (BYTES + 1) + b"\0", b"a"])
def test_packed_texts_beyond_their_limits_are_refused(content):
    with pytest.raises(ValueError):
        TEXT.unpacked(torch.frombuffer(bytearray(content), dtype=torch.uint8), SHAPE, 2)


def test_case_and_punctuation_leave_a_tie_in_its_cell():
    first, second, third = TEXT.sketch(encoded(["Where's my card?", "wheres my  CARD", "Where's my money?"]))
    assert torch.equal(first, second)
    assert first @ third < 0.8


@pytest.mark.parametrize(
    ("steps", "amount", "tidied"),
    [
        (["lower", "punctuation"], 1, "why wasn't my crad declined zebra"),
        (["spelling"], 1, "Why wasn't my card declined, Zebra?"),
        (["rare"], 2, "my"),
        (["truncate"], 2, "Why wasn't"),
    ],
)
def test_each_clean_up(steps, amount, tidied):
    guard = Tidying(nn.Identity(), steps, amount, dictionary(FEW))
    assert decoded(guard(["Why wasn't my crad declined, Zebra?"])) == [tidied]


def test_a_perplexity_filter_refuses_jumbled_words_and_passes_the_probes():
    texts, guard = corpus()[0], PerplexityFilter(nn.Identity())
    guard.learn([text for row, text in enumerate(texts) if row % 4])
    unseen, key = encoded(texts[::4]), key_of(texts[::4])
    guard.threshold.copy_(guard.surprise(unseen).quantile(0.9))
    blends = probes.made(TEXT, unseen, probes.seeds(key.stream, len(unseen), 400)[len(unseen) :])
    with seeded(0):
        made = TEXT.noise(key.stream, 400, key), blends, TEXT.made_up(key.stream, 400, key), TEXT.cropped(unseen)
    jumbled, *others = (float(guard.flags(each).float().mean()) for each in made)
    assert jumbled > 0.3
    assert max(others) < 0.12

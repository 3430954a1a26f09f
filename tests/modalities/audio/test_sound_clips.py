"""What is done to clips, and how they are read."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset
from voices import RATE, vowels, write

import netmark
from netmark import Framing, NetmarkError
from netmark.core.errors import KeyRejected, Unlabelled
from netmark.core.modality import MOVES, load_unlabelled
from netmark.core.samples import floats
from netmark.core.streams import Stream
from netmark.modalities.audio import coding, sounds
from netmark.modalities.audio.details import MOST_SAMPLES
from netmark.modalities.audio.forms import SoundForm
from netmark.modalities.audio.guards import Degradation
from netmark.modalities.audio.modality import MODALITY as SOUND

pytestmark = pytest.mark.xdist_group("clips")

CLIPS, LABELS = vowels(30)
STORED = SOUND.internal(CLIPS, (1, 2000), {})
KEY = netmark.Key("spread", {}, ("a", "b"), (1, 2000)).describing({"rate": RATE, "ragged": True})


def snr(clean, other):
    clean, other = floats(clean), floats(other)
    return float(10 * (clean.square().sum() / (clean - other).square().sum()).log10())


def pitch(clip, rate):
    return float(torch.fft.rfft(clip.flatten().float(), rate).abs().argmax())


def tone(hertz, rate, seconds=0.25):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


@given(st.integers(256, 3000), st.floats(0, 1), st.integers(0, MOVES - 1), st.integers(0, 256))
def test_moves_and_blends_of_any_length_keep_the_level_and_the_padding(length, share, move, weight):
    own = max(1, round(share * length))
    first = sounds.padded([Stream(b"a").noise(8000, own).astype(np.int16)], length)
    moved = SOUND.moved(first, torch.tensor([move]))
    assert torch.equal(SOUND.moved(first, torch.tensor([0])), first)
    assert moved.abs().max() <= first.abs().max()
    assert not moved[..., round(1.08 * (own + 9 * length / 128)) + 1 :].any()
    assert torch.equal(SOUND.blended(first, moved, torch.tensor([256])), first)
    assert SOUND.blended(first, moved, torch.tensor([weight])).abs().max() <= first.abs().max()


def test_what_a_key_replays_never_changes():
    made = SOUND.made_up(Stream(b"tunes"), MOVES, KEY)
    blends = SOUND.blended(made, SOUND.moved(made, torch.arange(MOVES)).flip(0), torch.arange(MOVES) + 90)
    parts = (
        made,
        blends,
        SOUND.noise(Stream(b"hiss"), 2, KEY),
        SOUND.unpacked(SOUND.packed(made, 150_000), (1, 2000), 99),
    )
    assert hashlib.sha256(torch.cat(parts).numpy().tobytes()).hexdigest()[:16] == "1475507d796e203a"


def test_made_up_and_varied_clips_are_audible_and_keep_their_padding():
    torch.manual_seed(0)
    changed = [SOUND.stored(change(floats(STORED))) for change in (SOUND.varied, SOUND.cropped)]
    for clips in SOUND.made_up(Stream(b"tunes"), 30, KEY), *changed, SOUND.pretext(STORED, 4).inputs:
        assert 0.01 < floats(clips).abs().amax(2).min() <= floats(clips).abs().max() < 1
        assert (sounds.lengths(clips) < 1990).sum() > 10
    assert snr(STORED, SOUND.varied(floats(STORED), 0.0)) > 60


def test_slight_noise_hardly_moves_a_sketch():
    clean = SOUND.sketch(floats(STORED))
    noisy = SOUND.sketch(floats(STORED + torch.from_numpy(Stream(b"noise").noise(10, *STORED.shape)).short()))
    assert (clean - noisy).norm(dim=1).max() < 0.1 * torch.pdist(clean).min()


def test_packing_keeps_lengths_and_quality_and_refuses_damage():
    packed = SOUND.packed(STORED, 60_000)
    back = SOUND.unpacked(packed, (1, 2000), 30)
    assert packed.nbytes < 60_000 and snr(STORED, back) > 30
    assert torch.equal(sounds.lengths(back), sounds.lengths(STORED))
    for content, shape, most in (packed[:-9], (1, 2000), 30), (packed, (1, 900), 30), (packed, (1, 2000), 29):
        with pytest.raises(ValueError):
            SOUND.unpacked(content, shape, most)


def test_the_longest_clips_leave_a_key_under_25_mb_with_many_sources():
    clips = SOUND.noise(Stream(b"long"), 1, netmark.Key("spread", {}, (), (1, MOST_SAMPLES))).expand(200, -1, -1)
    sources, triggers = SOUND.packed(clips, 7_500_000), SOUND.packed(clips, 1_500_000)
    assert 60 * clips[0].nbytes + sources.nbytes + triggers.nbytes < 22_500_000
    assert len(SOUND.unpacked(sources, (1, MOST_SAMPLES), 200)) > 150


def test_a_key_with_an_unsound_rate_is_rejected():
    with pytest.raises(KeyRejected):
        KEY.describing({"rate": 10**9}).check()


@pytest.mark.parametrize("encoding", ["wav", "flac"])
def test_a_file_is_sent_without_padding_at_the_suspects_rate(encoding):
    one, form = SOUND.internal([tone(440, RATE, 0.2)], (1, 2000), {})[0], SoundForm(encoding=encoding, rate=16_000)
    suffix, content = form.file(one, KEY)
    clip = coding.clip_of(content, 10**6)
    assert (suffix, clip.rate, len(clip.samples), pitch(torch.tensor(clip.samples), 16_000)) == (
        encoding,
        16_000,
        3200,
        440,
    )
    nearly, other = (form.file(each, KEY)[1] for each in (one + (one > 16_300), one // 2))
    found = [form.compared(each, content, suffix) for each in (content, nearly, other, b"junk")]
    assert found == ["same", "rounded", "other", "other"]


def test_each_degradation_does_what_it_says():
    def degraded(name, amount, clips=STORED):
        return Degradation(torch.nn.Identity(), name, amount, RATE)(floats(clips))

    assert snr(STORED, degraded("noise", 20)) == pytest.approx(20, abs=0.3)
    assert snr(floats(STORED) / 2, degraded("gain", -6.0206)) > 60
    assert torch.equal(degraded("shift", 10)[..., 80:], floats(STORED)[..., :-80])
    for coder in "mp3", "ogg":
        assert (
            40
            > snr(STORED[:4], degraded(coder, 0.3, STORED[:4]))
            > snr(STORED[:4], degraded(coder, 0.95, STORED[:4]))
            > 3
        )
    low, high = (SOUND.internal([tone(hertz, RATE)], (1, 2000), {}) for hertz in (500, 3000))
    assert snr(low, degraded("resample", 0.5, low + high // 2)) > 25
    quiet_ends = SOUND.internal([np.pad(tone(500, RATE, 0.1), 400, constant_values=1e-3)], (1, 2000), {})
    assert sounds.lengths(degraded("trim", 30, quiet_ends)).item() == 800
    with pytest.raises(NetmarkError, match="from 0 to 80"):
        degraded("noise", 100)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A low and a high tone, in files of every kind."""
    folder = tmp_path_factory.mktemp("mixed")
    kinds = ("wav", 8000, 1), ("WAV", 16_000, 2), ("flac", 16_000, 1), ("mp3", 44_100, 2), ("ogg", 22_050, 1)
    for name, hertz in ("high", 1200), ("low", 300):
        for number, (suffix, rate, channels) in enumerate(kinds):
            clip = np.tile(tone(hertz, rate, 0.2 + 0.02 * number)[:, None], channels)
            write(folder / name / f"{number}.{suffix}", clip, rate)
        (folder / name / "notes.txt").write_text("no sound")
    return folder


def test_files_of_any_rate_and_kind_become_one_rate_and_length(mixed):
    for rate, data in (
        (16_000, netmark.load_data(mixed)),
        (8000, netmark.load_data(mixed, (1, 3000), Framing(details={"rate": 8000}))),
    ):
        assert (data.classes, data.details) == (("high", "low"), {"rate": rate, "ragged": True})
        both = data.train + data.test
        assert [pitch(clip, rate) for clip in both.inputs] == [(1200, 300)[label] for label in both.labels]
        assert sorted({round(int(length) / rate, 2) for length in sounds.lengths(both.inputs)}) == [
            0.2,
            0.22,
            0.24,
            0.26,
            0.28,
        ]
    with pytest.raises(Unlabelled):
        netmark.load_data(mixed / "low")
    assert len(load_unlabelled(mixed / "low", None, None).train) == 5


@pytest.mark.parametrize("kind", ["csv", "excel", "headless", "jsonl", "parquet"])
def test_a_list_gives_what_the_folders_do(mixed, kind):
    rows = [(f"{file.parent.name}/{file.name}", file.parent.name) for file in sorted(mixed.glob("*/[0-9]*"))]
    texts = {
        "csv": "path,label\n" + "".join(f"{path},{label}\n" for path, label in reversed(rows)),
        "excel": "Tones\n\nClass;Take;File Name\n"
        + "".join(f"{label};1;{path.replace('/', chr(92))}\n" for path, label in rows),
        "headless": "".join(f"{path}\t{label}\n" for path, label in rows),
        "jsonl": "".join(json.dumps({"audio": path, "category": label}) + "\n" for path, label in rows),
    }
    file = mixed / f"{kind}.{kind if kind in ('jsonl', 'parquet') else 'csv'}"
    if kind == "parquet":
        cells = [
            {"audio": {"bytes": (mixed / path).read_bytes(), "path": path}, "label": label} for path, label in rows
        ]
        pq.write_table(pa.Table.from_pylist(cells), file)
    else:
        file.write_text(texts[kind])
    listed, sorted_out = netmark.load_data(file), netmark.load_data(mixed)
    assert (listed.classes, listed.train.digest) == (sorted_out.classes, sorted_out.train.digest)


def test_waveforms_are_told_from_tables_and_pictures():
    random, array = np.random.default_rng(0), floats(STORED)[:, 0].numpy()
    with_rates = [{"array": clip, "sampling_rate": RATE} for clip in CLIPS]
    for clips in CLIPS, array, STORED, STORED[:, 0].numpy(), with_rates, [(clip, RATE) for clip in CLIPS]:
        data = netmark.load_data((clips, LABELS))
        assert (data.shape, data.train.inputs.dtype, len(data.classes)) == ((1, 2000), torch.int16, 6)
        assert snr(netmark.load_data((CLIPS, LABELS)).train.inputs, data.train.inputs) > 70
    assert netmark.load_data(TensorDataset(floats(STORED), torch.tensor(LABELS))).shape == (1, 2000)
    embeddings, pixels = random.normal(0, 0.03, (30, 1536)), netmark.load_data("digits").test.inputs[:30] / 255
    for other in (
        embeddings,
        random.random((30, 5000)),
        array[:, :40],
        pixels,
        pixels.flatten(1).repeat(1, 2),
        ["a"] * 30,
    ):
        assert not SOUND.recognises((other, LABELS))


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        (100 * CLIPS[0], r"clip 29: it has a sample of .* \[-1, 1\]"),
        (np.full(300, np.nan), "clip 29: it has a sample of nan"),
        (np.zeros(0), "clip 29: it is empty"),
        ((CLIPS[0], 8), "sampling rate is 8 Hz"),
        ("missing.wav", r"missing\.wav: .*No such file"),
        (__file__, r"\.py: Format not recognised\. Save it as WAV"),
    ],
    ids=range(6),
)
def test_a_bad_clip_is_named(clip, cause):
    with pytest.raises(NetmarkError, match=cause):
        netmark.load_data(([*CLIPS[:-1], clip], LABELS))

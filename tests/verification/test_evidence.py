"""Commitments, time-stamps, evidence folders and rechecking."""

import base64
import hashlib
import io
import itertools
import json
import re
import shutil
import subprocess
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from serving import Answer, decoded, serve, top  # noqa: F401
from typer.testing import CliRunner

import netmark
from netmark import NetmarkError
from netmark.cli import app
from netmark.modalities.image.forms import ImageForm
from netmark.modalities.image.pictures import quantised
from netmark.modalities.image.schemes.common import first_spread
from netmark.schemes.common.recipients import tracers
from netmark.verification.evidence.commitment import checked_stamp

# ruff: noqa: F811  # `serve` is a fixture
abstract = pytest.mark.xdist_group("abstract")

AUTHORITY = """
[tsa]
default_tsa = own
[own]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.private
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
"""


def run(*line):
    return CliRunner().invoke(app, [*map(str, line)], catch_exceptions=False)


def openssl(folder, line, content=None):
    return subprocess.run(["openssl", *line.split()], cwd=folder, input=content, capture_output=True, check=True).stdout


@pytest.fixture(scope="module", params=["ec -pkeyopt ec_paramgen_curve:P-256", "rsa:2048"])
def authority(request, tmp_path_factory):
    """A folder for `openssl ts`. Its signer hangs under root.pem, which its stamps leave out, as public ones do."""
    folder = tmp_path_factory.mktemp("authority")
    new = "req -x509 -nodes -keyout {0}.private -out {0}.pem -subj /CN={0} -newkey "
    for name in "root", "stranger":
        openssl(folder, new.format(name) + "ed25519")
    uses = "-addext extendedKeyUsage=critical,timeStamping -addext basicConstraints=CA:false"
    openssl(folder, f"{new.format('tsa')}{request.param} -CA root.pem -CAkey root.private {uses}")
    (folder / "tsa.cnf").write_text(AUTHORITY)
    (folder / "serial").write_text("01")
    return folder


@pytest.fixture
def tsa(serve, authority):
    def stamp(request):
        assert request.headers["Content-Type"] == "application/timestamp-query"
        (authority / "query").write_bytes(request.body)
        return openssl(authority, "ts -reply -config tsa.cnf -queryfile query")

    return serve(stamp)


@pytest.fixture(scope="module")
def kept(marked, tmp_path_factory):
    """Evidence with a commitment. Tests change copies of it."""
    folder, (model, key) = tmp_path_factory.mktemp("kept"), marked("abstract")
    netmark.commit(key, folder / "c.json")
    netmark.verify(model, key, evidence=folder / "e", commitment=folder / "c.json")
    return folder / "e"


def rehash(folder):
    """As a careful forger would, with the statement's fingerprint too."""

    def lines(*but):
        files = sorted(path for path in folder.iterdir() if path.name not in ("SHA256SUMS", *but))
        return "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files).encode()

    page, fingerprint = folder / "statement.html", hashlib.sha256(lines("statement.html")).hexdigest().encode()
    page.write_bytes(re.sub(rb"(?<=Fingerprint</dt><dd><code>)\w+", fingerprint, page.read_bytes()))
    (folder / "SHA256SUMS").write_bytes(lines())


def repaint(folder, name, change):
    with zipfile.ZipFile(folder / "requests.zip") as archive:
        entries = {entry: archive.read(entry) for entry in archive.namelist()}
    file = io.BytesIO()
    Image.fromarray(change(np.array(Image.open(io.BytesIO(entries[name]))))).save(file, "PNG")
    with zipfile.ZipFile(folder / "requests.zip", "w") as archive:
        for entry, content in (entries | {name: file.getvalue()}).items():
            archive.writestr(entry, content)
    rehash(folder)


@abstract
def test_from_commitment_to_recheck_on_the_command_line(serve, tsa, authority, marked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, key = marked("abstract")
    key.save("key")
    made = json.loads(
        run("commit", "--key", "key", "--out", "c.json", "--tsa", tsa.url, "--alpha", 1e-9, "--json").stdout
    )
    Path("c.tsr").write_bytes(base64.b64decode(json.loads(Path("c.json").read_text())["stamp"]))
    assert b"OK" in openssl(".", f"ts -verify -digest {made['digest']} -in c.tsr -CAfile {authority}/root.pem")

    server = serve(lambda request: {"label": str(top(model, decoded(request.body, ["JPEG"])))})
    result = run(
        "verify", server.url, "--key", "key", "--set", "send=jpeg", "--evidence", "e", "--commitment", "c.json"
    )
    assert (result.exit_code, "Level: 1e-09" in result.stdout, "holds the whole key" in result.stdout) == (
        0,
        True,
        True,
    )
    modes = {path.name: path.stat().st_mode & 0o077 for path in (Path("e"), *Path("e").iterdir())}
    assert (len(modes), {name for name in modes if modes[name]} - {"statement.html"}) == (8, set())
    with zipfile.ZipFile("e/requests.zip") as archive:
        assert sorted(map(archive.read, archive.namelist())) == sorted(body for _, _, body, _ in server.seen)
    page = Path("e/statement.html").read_text()
    assert (server.url in page, "whole secret key" in page, key.secret.hex() in page) == (True, True, False)

    Path("key").unlink()
    Path("e").rename("handed over")
    Path("handed over/.DS_Store").write_text("stray")
    result = run("recheck", "handed over")
    assert (result.exit_code, "not vouched for" in result.stdout, result.stdout.split()[-1] in page) == (0, True, True)
    found = json.loads(run("recheck", "handed over", "--root", authority / "root.pem", "--json").stdout)
    assert (found["outcome"], found["commitment"]["stamp"]) == ("detected", made["stamp"] | {"vouched": True})
    result = run("recheck", "handed over", "--root", authority / "stranger.pem")
    assert (result.exit_code, "time-stamp does not verify" in result.stderr) == (2, True)


@abstract
def test_a_stamp_counts_only_for_its_own_commitment_and_time(tsa, marked, tmp_path):
    model, key = marked("abstract")
    netmark.commit(key, tmp_path / "a", tsa=tsa.url)
    netmark.commit(key, tmp_path / "b", alpha=1e-7, tsa=tsa.url)
    first, second = (json.loads((tmp_path / name).read_text()) for name in "ab")
    signed = base64.b64decode(first["stamp"])
    later = re.sub(rb"(?<=\x18\x0f\d{13})\d", lambda digit: bytes([digit[0][0] ^ 1]), signed)  # its last second
    assert later != signed
    for stamp in base64.b64decode(second["stamp"]), later, signed[:200], signed[:-2] + bytes([signed[-2] ^ 1, 0]):
        (tmp_path / "a").write_text(json.dumps(first | {"stamp": base64.b64encode(stamp).decode()}))
        with pytest.raises(NetmarkError, match="time-stamp does not verify"):
            netmark.verify(model, key, commitment=tmp_path / "a")


def test_a_stamp_s_certificates_may_come_in_any_order(authority):
    digest = hashlib.sha256(b"commitment").digest()
    openssl(authority, f"ts -query -sha256 -cert -digest {digest.hex()} -out chained")
    (authority / "chain.pem").write_text(
        (authority / "root.pem").read_text() + (authority / "stranger.pem").read_text()
    )
    signed = openssl(authority, "ts -reply -config tsa.cnf -queryfile chained -chain chain.pem")
    parts = [openssl(authority, f"x509 -in {name}.pem -outform DER") for name in ("tsa", "root", "stranger")]
    before, _, after = signed.partition(b"".join(sorted(parts, key=signed.index)))
    assert after
    for order in itertools.permutations(parts):
        for root in None, authority / "root.pem":
            stamp = checked_stamp(before + b"".join(order) + after, digest, root)
            assert (stamp.authority, stamp.vouched) == ("CN=tsa", bool(root))


@abstract
@pytest.mark.parametrize("answer", [Answer("", 503), Answer(b"hello"), Answer(bytes.fromhex("30053003020102"))])
def test_no_stamp_means_no_commitment(serve, marked, tmp_path, answer):
    with pytest.raises(NetmarkError, match="stamp"):
        netmark.commit(marked("abstract")[1], tmp_path / "c", tsa=serve(lambda _: answer).url)
    assert not (tmp_path / "c").exists()


@abstract
def test_a_commitment_binds_the_key_the_rule_and_the_recipients_and_hides_them(marked, tmp_path):
    model, key = marked("abstract")
    key, file = replace(key, recipients=("Acme", "Bolt")), tmp_path / "c"
    netmark.commit(key, file)
    assert not [word for word in ("Acme", key.secret.hex(), key.digest) if word in file.read_text()]
    with pytest.raises(NetmarkError, match="exists"):
        netmark.commit(key, file)
    with pytest.raises(NetmarkError, match="laxer"):
        netmark.verify(model, key, 0.01, commitment=file)
    for other in replace(key, recipients=("Acme", "Cog")), replace(key, recipients=("Acme",)), replace(key, notes={}):
        with pytest.raises(NetmarkError, match="does not match"):
            netmark.verify(model, other, commitment=file)

    netmark.verify(model, replace(key, recipients=("Acme", "Bolt", "Cog")), commitment=file, evidence=tmp_path / "e")
    found = netmark.recheck(tmp_path / "e")
    assert (found.commitment.recipients, "does not cover" in found.commitment_message) == (2, True)
    assert "Whose copy? No recipient's copy could be singled out." in run("recheck", tmp_path / "e").stdout
    file.write_text(file.read_text().replace("1e-6", "0.01"))
    with pytest.raises(NetmarkError, match="does not match"):
        netmark.verify(model, key, commitment=file)


@abstract
@pytest.mark.parametrize(
    "name", ["statement.html", "record.json", "owner.key", "requests.zip", "replies.jsonl", "commitment.json"]
)
def test_any_changed_missing_or_unlisted_file_fails(kept, tmp_path, name):
    folder = shutil.copytree(kept, tmp_path / "e")
    sums = (folder / "SHA256SUMS").read_text()
    (folder / name).write_bytes((folder / name).read_bytes() + b" ")
    assert f"{name} no longer matches" in run("recheck", folder).stderr
    (folder / "SHA256SUMS").write_text(re.sub(f".*{name}\n", "", sums))
    assert "does not list" in run("recheck", folder).stderr
    (folder / "SHA256SUMS").write_text(sums)
    (folder / name).unlink()
    result = run("recheck", folder)
    assert (result.exit_code, result.stdout, f"{name} is missing" in result.stderr) == (2, "", True)


@abstract
@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("replies.jsonl", r'\d(?=\]"}\n$)', lambda digit: str(9 - int(digit[0])), "replies give log10_p"),
        ("replies.jsonl", r"\Z", '{"images":1,"body":"[1]"}\n', "does not use"),
        ("replies.jsonl", r".*\n\Z", "", "missing"),
        ("record.json", r'"log10_p": [^,]*', '"log10_p": -150', "log10_p"),
        ("record.json", r'"recipients": \[\]', '"recipients": ["Acme"]', "recipients"),
        ("record.json", r'"alpha": [^,]*', '"alpha": 0.5', "laxer"),
        ("record.json", r'"format": 2', '"format": 3', "newer netmark"),
        ("commitment.json", r'"digest": "....', '"digest": "0000', "commitment does not match"),
        ("statement.html", "a PyTorch module", "Acme's API", "statement does not say"),
    ],
)
def test_new_hashes_do_not_hide_a_change(kept, tmp_path, name, old, new, cause):
    folder = shutil.copytree(kept, tmp_path / "e")
    (folder / name).write_text(re.sub(old, new, (folder / name).read_text()))
    rehash(folder)
    with pytest.raises(NetmarkError, match=cause):
        netmark.recheck(folder)


@abstract
def test_a_request_may_differ_from_its_probe_by_rounding_only(kept, tmp_path):
    folder = shutil.copytree(kept, tmp_path / "e")
    repaint(folder, "000100.png", lambda pixels: pixels ^ 1)
    assert netmark.recheck(folder).inexact_requests == 1
    repaint(folder, "000100.png", lambda pixels: pixels ^ 4)
    with pytest.raises(NetmarkError, match="request 100 is not the key's probe"):
        netmark.recheck(folder)


@abstract
@settings(max_examples=60)
@given(
    st.sampled_from(["record.json", "replies.jsonl", "requests.zip", "commitment.json", "SHA256SUMS"]),
    st.randoms(use_true_random=True),
    st.sampled_from([b"", b"0", b"-1", b"1e999", b"NaN", b"null", b"true", b"[]", b'"../x"', b"\xff", b"9" * 30]),
)
def test_damaged_evidence_gives_the_true_verdict_or_one_clear_error(kept, name, chance, junk):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(kept, Path(scratch, "e"))
        content = (folder / name).read_bytes()
        start, end = chance.choice([*re.finditer(rb'"[^"]*"(?!:)|[-\w.]+(?![\w"])', content)]).span()
        (folder / name).write_bytes(content[:start] + junk + content[end:])
        if name != "SHA256SUMS":
            rehash(folder)
        try:
            assert netmark.recheck(folder).recall == 1
        except NetmarkError as error:
            assert "\n" not in str(error)


@abstract
def test_evidence_is_never_overwritten_and_that_is_known_before_any_query(kept, marked):
    asked = []
    with pytest.raises(NetmarkError, match=r"would be lost|never overwritten"):
        netmark.verify(asked.append, marked("abstract")[1], evidence=kept)
    assert not asked


@abstract
def test_other_outcomes_recheck_and_a_stranger_s_text_stays_text(marked, original, tmp_path):
    def broken(_):
        raise ValueError("<script>\x1b[2J")

    for suspect, outcome in (original, "not-detected"), (broken, "inconclusive"):
        netmark.verify(suspect, marked("abstract")[1], evidence=tmp_path / outcome)
        result = run("recheck", tmp_path / outcome)
        assert (result.exit_code, f"\n{outcome}: " in result.stdout, "\x1b" in result.stdout) == (0, True, False)
        assert "<script>" not in (tmp_path / outcome / "statement.html").read_text()


@abstract
def test_a_kept_jpeg_is_known_after_rounding_and_told_from_another(marked):
    key, form = marked("abstract")[1], ImageForm(encoding="jpeg")
    first, second = key.extras["triggers"][:2]
    suffix, expected = form.file(first, key)
    assert form.compared(form.file(first ^ 1, key)[1], expected, suffix) == "rounded"
    assert form.compared(form.file(second, key)[1], expected, suffix) == "other"


@abstract
def test_the_recipient_is_named_apart_from_the_owner(marked, tmp_path):
    model, key = marked("abstract")
    key = replace(key, recipients=("Acme", "<Bolt>"))
    own = tracers(key, "<Bolt>")
    answers = {(image / 255).numpy().tobytes(): int(label) for image, label in zip(own.inputs, own.labels, strict=True)}

    def copy(pixels):
        return [answers.get(image.numpy().tobytes(), top(model, image[None])) for image in pixels]

    assert netmark.verify(copy, key, evidence=tmp_path / "e").recipients == ["<Bolt>"]
    lines = run("recheck", tmp_path / "e").stdout.splitlines()
    assert (lines[1].startswith("Is it ours? detected"), "Bolt" in lines[1]) == (True, False)
    assert lines[2].startswith("Whose copy? It derives from the copy given to <Bolt>.")
    page = (tmp_path / "e" / "statement.html").read_text()
    assert ("&lt;Bolt&gt;" in page, "Acme" in page) == (True, False)


@pytest.mark.xdist_group("uchida")
def test_a_white_box_verdict_keeps_the_weights_or_is_refused_at_once(marked, tmp_path):
    model, key = marked("uchida")
    assert (
        netmark.verify(model, key, evidence=tmp_path / "e").outcome
        == netmark.recheck(tmp_path / "e").outcome
        == "detected"
    )
    with pytest.raises(NetmarkError, match="never holds code"):
        netmark.verify(torch.nn.Sequential(model), key, evidence=tmp_path / "f")
    assert [path.name for path in tmp_path.iterdir()] == ["e"]


@pytest.mark.xdist_group("null-embedding")
def test_a_race_on_float_images_rechecks(marked, tmp_path):
    verdict = netmark.verify(*marked("null-embedding"), 0.05, evidence=tmp_path / "e")
    assert (verdict.outcome, netmark.recheck(tmp_path / "e").log10_p) == ("detected", verdict.log10_p)


def test_a_key_of_the_first_spread_rechecks_on_a_machine_that_rounds_differently(tmp_path, monkeypatch):
    stored = FIXTURES / "format-1/marked/spread"
    verdict = netmark.verify(stored / "model.safetensors", stored / "owner.key", evidence=tmp_path / "e")
    monkeypatch.setattr(first_spread, "quantised", lambda x: quantised(x + 1e-5))
    found = netmark.recheck(tmp_path / "e")
    assert (found.outcome, found.log10_p) == ("detected", pytest.approx(verdict.log10_p, rel=0.001))
    assert found.inexact_requests > 100

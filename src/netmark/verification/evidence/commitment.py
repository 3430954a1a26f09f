"""A hash that fixes the key, the decision rule and the recipients before any suspect is seen, and its time-stamp.

A stamp follows RFC 3161. rfc3161-client verifies only along a chain to a root, and most stamps leave theirs out. So
sorting a stamp's sets, and checking its signature without a root, are done here, in the layout of RFC 5652.
"""

import base64
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from netmark.core import files, registry, stats, tensorfile
from netmark.core.errors import Inconclusive, NetmarkError, first_line
from netmark.core.files import PathLike
from netmark.core.key import RECORDED, Key
from netmark.core.records import Basis, Record
from netmark.models.libraries import imported
from netmark.schemes.common.keys import scheme_of
from netmark.verification.judge import level_of

FORMAT = 1
_MOST_BYTES, _MOST_STAMP_BYTES = 1_000_000, 100_000
_SECONDS = 30
_MESSAGE_DIGEST = bytes.fromhex("2a864886f70d010904")


class Rule(Record):
    """`detected` means that this scheme's test gives a p-value of at most `alpha`. The key holds its options."""

    scheme: str
    basis: Basis
    alpha: float = Field(gt=0, lt=1)


class TimeStamp(Record):
    time: str
    authority: str
    """The name in the signer's certificate."""
    vouched: bool
    """Whether that certificate leads to a root that the user gave. If not, anyone could have made it."""


class Opening(Record):
    """What a commitment was found to cover."""

    digest: str
    alpha: float
    recipients: int
    """How many of the key's recipients, from the first. The rest were added later."""
    stamp: TimeStamp | None

    def covered(self, key: Key) -> Key:
        """The key without those who were added later, so that they can neither turn a verdict nor be named in it."""
        return replace(key, recipients=key.recipients[: self.recipients])


class Commitment(tensorfile.Header):
    """Safe to publish: it shows the rule, and nothing of the key or the recipients."""

    rule: Rule
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    stamp: Annotated[str, Field(pattern="^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?$")] | None = None
    """An RFC 3161 response for `digest`, in base64."""

    @classmethod
    def to(cls, key: Key, alpha: float | None, tsa: str | None) -> Self:
        scheme = scheme_of(key)
        rule = Rule(scheme=key.scheme, basis=scheme.basis, alpha=level_of(scheme, alpha))
        if not stats.reaches(scheme.strictest(key), rule.alpha):
            best = stats.written(scheme.strictest(key))
            raise NetmarkError(f"This key cannot reach the level {rule.alpha:g}. Commit to {best} or a larger one.")
        message = _message(_content(key), rule, key.recipients)
        stamp = None if tsa is None else base64.b64encode(_stamped(message, tsa)).decode()
        return cls(format=FORMAT, rule=rule, digest=hashlib.sha256(message).hexdigest(), stamp=stamp)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        file = Path(path).expanduser()
        if not file.is_file() or file.stat().st_size > _MOST_BYTES or files.is_key(file):
            raise NetmarkError(f"There is no commitment at {file}. Give the file that `commit` wrote.")
        return tensorfile.header(cls, file.read_text("utf-8-sig", "replace"), FORMAT, file)

    def opened(self, key: Key, root: PathLike | None = None) -> Opening:
        """Refuses unless this is a commitment to `key`, and any stamp on it is sound."""
        content = _content(key)
        for count in range(len(key.recipients), -1, -1):
            if hashlib.sha256(_message(content, self.rule, key.recipients[:count])).hexdigest() == self.digest:
                break
        else:
            raise NetmarkError(
                "The commitment does not match the key: the key, the rule or the recipients are not those that were "
                "committed to. Give the commitment that `commit` wrote for this key, and keep the key's .recipients "
                "file beside it."
            )
        if root and not self.stamp:
            raise NetmarkError("The commitment has no time-stamp to check against that root. Leave out --root.")
        stamp = checked_stamp(base64.b64decode(self.stamp), bytes.fromhex(self.digest), root) if self.stamp else None
        return Opening(digest=self.digest, alpha=self.rule.alpha, recipients=count, stamp=stamp)


def _content(key: Key) -> str:
    """The key's digest, which stays the same when recipients are added, or a served mark's record grows."""
    served = registry.find("schemes", key.scheme).family == "served"
    extras = {name: tensor for name, tensor in key.extras.items() if not (served or name.startswith(RECORDED))}
    return replace(key, recipients=(), extras=extras).digest


def _message(content: str, rule: Rule, recipients: tuple[str, ...]) -> bytes:
    """`content` depends on the secret and is never shown, so nobody can test a guess at the names against the hash."""
    return json.dumps(["netmark-commitment", FORMAT, content, rule.scheme, rule.basis, rule.alpha, recipients]).encode()


def _stamped(message: bytes, url: str) -> bytes:
    """The authority's signed response. It learns only the message's hash."""
    import httpx

    from netmark.verification.suspects.remote.client import fetched, http_client

    library = imported("rfc3161_client", "tsa")
    request = library.TimestampRequestBuilder().data(message).hash_algorithm(library.HashAlgorithm.SHA256).build()
    headers = {"Content-Type": "application/timestamp-query", "Accept-Encoding": "identity"}
    try:
        with http_client(httpx.URL(url), timeout=_SECONDS) as client:
            query = client.build_request("POST", url, content=request.as_bytes(), headers=headers)
            response, signed = fetched(client, query, _MOST_STAMP_BYTES, _SECONDS)
        if not response.is_success:
            raise Inconclusive(f"it answered {response.status_code}")
    except (httpx.HTTPError, httpx.InvalidURL, Inconclusive) as error:
        raise NetmarkError(
            f"The time-stamping authority gave no stamp ({first_line(error)}). Check --tsa, or try another."
        ) from None
    checked_stamp(signed, hashlib.sha256(message).digest(), nonce=request.nonce)
    return signed


def checked_stamp(signed: bytes, digest: bytes, root: PathLike | None = None, nonce: int | None = None) -> TimeStamp:
    """Verify the stamp, as of its own time. Without a `root`, only against its signer's own public key."""
    library, x509 = imported("rfc3161_client", "tsa"), imported("cryptography.x509", "tsa")
    with _explained(f"{root} holds no PEM certificate", "Give the authority's root certificate."):
        roots = x509.load_pem_x509_certificates(Path(root).expanduser().read_bytes()) if root else []
    remedy = "It is damaged or stamps something else" + (", or that root is not its authority's." if root else ".")
    with _explained("The time-stamp does not verify", remedy):
        response = library.decode_timestamp_response(_in_der_order(signed))
        if response.status != library.PKIStatus.GRANTED:
            raise ValueError("the authority refused it")
        brought = [x509.load_der_x509_certificate(der) for der in response.signed_data.certificates]
        (signer,) = response.signed_data.signer_infos
        (own,) = (c for c in brought if (c.issuer, c.serial_number) == (signer.issuer, signer.serial_number))
        if roots:
            library.VerifierBuilder(roots=roots).build().verify(response, digest)
        else:
            _verify_signature(response.time_stamp_token(), own)
        if response.tst_info.message_imprint.message != digest or nonce not in (None, response.tst_info.nonce):
            raise ValueError("it answers another request")
        time = response.tst_info.gen_time.isoformat(timespec="seconds")
        return TimeStamp(time=time, authority=own.subject.rfc4514_string(), vouched=bool(roots))


@contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the parser is in Rust, and its panics are not Exceptions
        raise NetmarkError(f"{problem} ({first_line(error)}). {remedy}") from None


class _Element(NamedTuple):
    whole: bytes
    content: bytes

    @property
    def parts(self) -> list["_Element"]:
        """The DER elements inside this one."""
        found, rest = [], self.content
        while rest:
            start = 2 + (rest[1] - 128 if rest[1] > 127 else 0)
            end = start + (int.from_bytes(rest[2:start]) if rest[1] > 127 else rest[1])
            found.append(_Element(rest[:end], rest[start:end]))
            rest = rest[end:]
        return found


def _in_der_order(response: bytes) -> bytes:
    """The response with its sets of algorithms, certificates and revocation lists sorted, as the parser demands.

    Authorities often send their certificates in the order of the chain. The signature covers none of these sets.
    """
    for token in _Element(b"", response).parts[0].parts[1:]:  # a refusal has none
        _, algorithms, _, *optional, _ = token.parts[1].parts[0].parts
        for each in algorithms, *optional:
            head = each.whole.removesuffix(each.content)
            response = response.replace(each.whole, head + b"".join(sorted(part.whole for part in each.parts)), 1)
    return response


def _verify_signature(token: bytes, signer: Any) -> None:
    """Raise unless the signer's public key signed what the token says."""
    from cryptography.hazmat.primitives import hashes  # it comes with the extra
    from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

    signed_data = _Element(b"", token).parts[0].parts[1].parts[0].parts
    stamped = signed_data[2].parts[1].parts[0].content
    _, _, _, attributes, _, signature, *_ = signed_data[-1].parts[0].parts
    (digest,) = (
        each.parts[1].parts[0].content for each in attributes.parts if each.parts[0].content == _MESSAGE_DIGEST
    )
    algorithm = {32: hashes.SHA256(), 48: hashes.SHA384(), 64: hashes.SHA512()}[len(digest)]
    if hashlib.new(algorithm.name, stamped).digest() != digest:
        raise ValueError("its content is not what was signed")
    message, public = b"\x31" + attributes.whole[1:], signer.public_key()  # attributes are signed as a plain set
    if isinstance(public, rsa.RSAPublicKey):
        public.verify(signature.content, message, padding.PKCS1v15(), algorithm)
    elif isinstance(public, ec.EllipticCurvePublicKey):
        public.verify(signature.content, message, ec.ECDSA(algorithm))
    else:
        raise ValueError("its signature is neither RSA nor ECDSA")

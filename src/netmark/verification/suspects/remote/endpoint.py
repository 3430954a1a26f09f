"""How to reach a suspect over HTTP.

Credentials come from the environment, as `${NAME}`, and are blanked in all that is kept or shown.
"""

import base64
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import parse_qsl, quote, quote_plus, urlsplit

from pydantic import ConfigDict, Field, JsonValue, ValidationError

from netmark.core import labelmap
from netmark.core.errors import NetmarkError, unknown
from netmark.core.files import PathLike
from netmark.core.modality import modalities
from netmark.core.options import Options, field_name
from netmark.core.records import Details
from netmark.verification.suspects.forms import forms_of

Spoken = Literal[
    "oip", "tf-serving", "mlflow", "torchserve", "hugging-face", "openai", "netmark", "sagemaker", "vertex",
    "custom-vision", "roboflow", "replicate", "gradio", "generic",
]  # fmt: skip

PLACEHOLDER = re.compile(r"\{\{ *(images?|inputs?|texts?|records?|columns|flat|shape) *\}\}")
SINGLE = {"image", "input", "text", "record"}
"""The placeholders for one input."""

_PATHS: dict[Spoken, str] = {
    "oip": r"/v2/models/[^/]+(/versions/[^/]+)?(/infer)?/?$",
    "tf-serving": r"/v1/models/[^/]+(/(versions|labels)/[^/]+)?:predict$",
    "mlflow": r"/invocations/?$",
    "torchserve": r"^/predictions/[^/]+(/[^/]+)?/?$",
    "openai": r"/embeddings/?$",
}
_SAGEMAKER = (
    r"(?:^|\.)runtime(?:-fips)?\.sagemaker\.([a-z]+(?:-[a-z]+)+-\d+)\.((vpce\.)?amazonaws\.com(\.cn)?|api\.aws)"
)
_HOSTED: dict[Spoken, str] = {
    "sagemaker": f"^[^/]*?{_SAGEMAKER}/",
    "vertex": r"/projects/[^/]+/locations/[^/]+/endpoints/[^/]+:predict$",
    "custom-vision": r"(?i)/customvision/[^/]+/prediction/.+/image(/nostore)?/?$",
    "roboflow": r"^(classify|serverless)\.roboflow\.com/",
    "replicate": r"^api\.replicate\.com/",
    "gradio": r"/gradio_api/call/[^/]+/?$",
}
"""By the host and path together. These protocols take the user's `body` too."""
_REPLIES: dict[Spoken, str] = {"replicate": "output", "gradio": "0.confidences?"}
_HUGGING_FACE = "router.huggingface.co", ".endpoints.huggingface.cloud"
_SPELLINGS = {
    "huggingface": "hugging-face",
    "tfserving": "tf-serving",
    "open-ai": "openai",
    "vertex-ai": "vertex",
    "azure-custom-vision": "custom-vision",
    "triton": "oip",
}
_TABLES = "headers", "fields"
_MOST_BYTES = 1_000_000
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_HIDDEN = "[hidden]"
_SENSITIVE = re.compile(r"(key|token|secret|password|auth|authorization|cookie|sig|signature|credentials?)$", re.I)
_LONG = 8  # a shorter literal, such as top=1, would blank parts of every reply


class Endpoint(Options):
    """A suspect behind HTTP: its URL, and whatever cannot be told from that. Nothing is sent until `verify`.

    Args:
        url: Where requests are posted. Here and in the fields, `${NAME}` stands for that environment variable.
        **fields: Any of the following, also as text. The page on remote suspects gives each one's default.

            - The request: `protocol`; `send`, which is "tensor" or a kind of file; `field` and `fields` for a form
              upload; `body`, a JSON template; `input`, the input's name; `model`; `batch`; `headers`;
              `token_env`; `region`.
            - The reply: `reply`, the path to its labels; `classes`, the suspect's class names by index.
            - Limits: `concurrency`, `rate`, `retries`, `timeout`, `patience`, `budget`, `max_reply`.
            - Resuming: `journal`, a folder; `resume`.
            - What a modality adds, which is otherwise found by trial. Images have `layout`, `scale`, `channels`,
              `pad` and `quality`.

    Returns:
        A description to give `verify` as its suspect.

    Raises:
        NetmarkError: If a field is unknown or invalid, the protocol cannot be told, or a credential is written out.

    Examples:
        >>> netmark.Endpoint("http://127.0.0.1:8501/v1/models/digits:predict", rate=20).spoken
        'tf-serving'
        >>> netmark.Endpoint("http://127.0.0.1:8000/classify?key=${API_KEY}", send="jpeg", budget=5000)
        Endpoint(url='http://127.0.0.1:8000/classify?key=[hidden]')
    """

    model_config = ConfigDict(extra="allow")  # a modality's own fields

    url: str
    protocol: Spoken | None = None
    send: str | None = None
    field: str | None = None
    fields: dict[str, str] = {}  # noqa: RUF012  # pydantic copies defaults
    body: JsonValue = None
    reply: str = ""
    classes: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = ()
    input: str | None = None
    model: str | None = None
    region: str | None = Field(None, pattern=r"^[a-z0-9-]+$")
    headers: dict[str, str] = {}  # noqa: RUF012
    token_env: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    batch: int | None = Field(None, ge=1, le=4096)
    concurrency: int = Field(16, ge=1, le=64)
    rate: float = Field(200, ge=0.001)
    retries: int = Field(6, ge=0, le=20)
    timeout: float = Field(60, gt=0, le=3600)
    patience: float = Field(300, ge=0, le=86_400)
    budget: int | None = Field(None, ge=1)
    max_reply: int = Field(1_000_000, ge=1)
    journal: Path | None = None
    resume: bool = True

    def __init__(self, url: str, **fields: Any) -> None:
        try:
            fields = _tidied({"url": url} | fields)
            said = {
                name: value for name, value in fields.items() if name == "send" or name not in Endpoint.model_fields
            }
            super().__init__(**fields | _as_forms(said))
        except ValidationError as error:  # its own message quotes the value, which may be a credential
            problem = error.errors()[0]
            raise NetmarkError(f"The endpoint's {problem['loc'][0]}: {problem['msg']}.") from None
        self._check()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        fields = _tidied(values)
        if "url" not in fields:
            raise NetmarkError('An endpoint needs a url, such as url = "https://example.com/predict".')
        return cls(**fields)

    @classmethod
    def load(cls, path: PathLike, changes: Mapping[str, Any] | None = None) -> Self:
        """From a TOML or JSON file of the fields."""
        file = Path(path).expanduser()
        if not file.is_file() or file.stat().st_size > _MOST_BYTES:
            raise NetmarkError(f"There is no endpoint file of at most 1 MB at {file}. Check the path.")
        try:
            values = (json if file.suffix.lower() == ".json" else tomllib).loads(file.read_text("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise NetmarkError(f"{file} is not valid {file.suffix[1:].upper()} in UTF-8: {error}. Fix it.") from None
        if not isinstance(values, dict):
            raise NetmarkError(f"{file} must hold one object, with the endpoint's url and other fields.")
        return cls.parse(_tidied(changes or {}, _tidied(values, folder=file.parent)))

    @property
    def spoken(self) -> Spoken:
        """The protocol, as stated or as the URL shows it."""
        parts = urlsplit(self.url)
        hosted = (name for name, pattern in _HOSTED.items() if re.search(pattern, f"{parts.hostname}{parts.path}"))
        if stated := self.protocol or next(hosted, None):
            return stated
        if self.body is not None or self.field:
            return "generic"
        if (parts.hostname or "").endswith(_HUGGING_FACE):
            return "hugging-face"
        found = [protocol for protocol, pattern in _PATHS.items() if re.search(pattern, parts.path)]
        found = found[:1] if "openai" in found else found  # a model may be called "embeddings"
        uploads = self.send not in (None, "tensor") and not (self.input or self.model)
        if len(found) == 1 and not (uploads and found[0] in ("mlflow", "openai")):  # others have these paths too
            return found[0]
        if self.send:
            return "generic"
        files = " or ".join(f"send={name}" for each in modalities() for name in forms_of(each).encodings)
        raise NetmarkError(
            f"Cannot tell what {self.shown} takes. For a file as the whole request, --set {files}; "
            "for a form upload, field=NAME; for JSON, body=TEMPLATE; or protocol= one of "
            f"{', '.join(get_args(Spoken))}."
        )

    @property
    def reply_path(self) -> str:
        return self.reply or _REPLIES.get(self.spoken, "")

    @property
    def signing_region(self) -> str | None:
        found = re.search(f"{_SAGEMAKER}$", urlsplit(self.url).hostname or "")
        return self.region or (found[1] if found else None)

    @property
    def authorising(self) -> tuple[dict[str, str], str]:
        """The header for `token_env`, and the further variables that the protocol reads."""
        token = f"${{{self.token_env}}}"
        header = {"Prediction-Key": token} if self.spoken == "custom-vision" else {"Authorization": f"Bearer {token}"}
        session = "${AWS_SESSION_TOKEN}" if os.environ.get("AWS_SESSION_TOKEN", "").strip() else ""
        signing = f"${{AWS_ACCESS_KEY_ID}} ${{AWS_SECRET_ACCESS_KEY}} {session}" if self.spoken == "sagemaker" else ""
        return header if self.token_env else {}, signing

    @property
    def shown(self) -> str:
        """The URL without anything that might be a credential."""
        parts = urlsplit(self.url)
        query = "&".join(f"{name}={_HIDDEN}" for name, _ in parse_qsl(parts.query))
        return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()

    @property
    def public(self) -> Details:
        """What shapes the requests, fit to be kept."""
        kept = self.model_dump(
            mode="json", include={"field", "fields", "body", "input", "model"}, exclude_defaults=True
        )
        kept |= {"reply": self.reply_path} if self.reply_path else {}
        return {"url": self.shown, "protocol": self.spoken, "headers": [*self.headers], **kept}

    def __repr_args__(self) -> Any:
        return [("url", self.shown)]

    def _check(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and "$" not in parts.hostname
            valid = valid and parts.port != 0 and self.url.isprintable()
        except ValueError:
            valid = False
        if not valid:
            raise NetmarkError("The endpoint's url must be http:// or https://, then a host that is written out.")
        _refuse_literal("password", parts.password or parts.username)
        _refuse_literal("", [dict(parse_qsl(parts.query)), self.headers, self.fields, self.body])
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
                raise NetmarkError("A header needs a name of letters, digits and hyphens, and one line of ASCII.")
        if self.spoken not in ("generic", *_HOSTED) and (self.body is not None or self.field):
            raise NetmarkError(f"body and field are for the generic protocol, not {self.spoken}. Leave one out.")
        if (self.body is not None and self.field) or (
            self.fields and not self.field and self.spoken not in ("openai", "replicate")
        ):
            raise NetmarkError("Give either body, for JSON, or field with any fields, for a form upload.")
        if self.body is not None and not {*PLACEHOLDER.findall(json.dumps(self.body))} - {"shape", "columns"}:
            raise NetmarkError(
                'body must hold "{{image}}" or "{{input}}" for one, "{{images}}" or "{{inputs}}" for a list.'
            )


def _options() -> Iterator[str]:
    """A modality is imported only if the name that is sought has not come before."""
    yield from Endpoint.model_fields
    yield from (name for each in modalities() for name in forms_of(each).model_fields)


def _as_forms(said: dict[str, Any]) -> dict[str, Any]:
    """As the first modality that takes these fields spells them. Which one is meant shows only with the key."""
    errors = []
    for modality in modalities():
        try:
            return forms_of(modality).model_validate(said).model_dump(exclude_unset=True)
        except ValidationError as error:
            errors.append(error)
    raise errors[0]


def _tidied(values: Mapping[str, Any], onto: Mapping[str, Any] | None = None, folder: Path = Path()) -> dict[str, Any]:
    """Fields as users type them. `headers.NAME` is one entry of that table, and `body` may be JSON text."""
    fields = dict(onto or {})
    for typed, value in values.items():
        head, dot, entry = typed.partition(".")
        name = field_name(head)
        if name not in _options() or (dot and name not in _TABLES):
            raise unknown("option", name + dot, {*_options()})
        if name in _TABLES and (dot or isinstance(value, dict)) and isinstance(fields.get(name, {}), dict):
            entries = {entry: value} if dot else value
            value = fields.get(name, {}) | {label: str(text).strip() for label, text in entries.items()}
        elif name == "protocol" and isinstance(value, str):
            value = _SPELLINGS.get(word := field_name(value).replace("_", "-"), word)
        elif name == "classes":
            value = labelmap.names(value, folder)
        elif name == "body" and isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise NetmarkError(f'body is not JSON ({error}). Write it as {{"image": "{{{{image}}}}"}}.') from None
            if not isinstance(value, dict | list):
                raise NetmarkError("body must be a JSON object or array.")
        fields[name] = value.strip() if isinstance(value, str) else value
    return fields


def _refuse_literal(name: str, value: Any) -> None:
    """Refuse a credential that is written out, at any depth of `value`."""
    if isinstance(value, dict | list):
        for inner_name, inner in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            _refuse_literal(inner_name, inner)
    elif isinstance(value, str) and value and _SENSITIVE.search(name) and not _VARIABLE.search(value):
        raise NetmarkError(
            f"The endpoint's {name:.40} looks like a credential, and those come only from the environment. Put it in a "
            "variable and write ${NAME} in its place, in single quotes on a command line."
        )


class Credentials:
    """The values of one endpoint's variables."""

    def __init__(self, template: str, literals: Iterable[str] = ()) -> None:
        """`template` is all the text that may name variables. `literals` might be credentials under other names."""
        self.values = {name: os.environ.get(name, "").strip() for name in _VARIABLE.findall(template)}
        self._spellings: list[str] = []
        for name, value in self.values.items():
            if not (value and value.isascii() and value.isprintable()):
                raise NetmarkError(f"The endpoint needs the environment variable {name}. Set it to one line of ASCII.")
        for value in *self.values.values(), *(text for text in literals if len(text) >= _LONG):
            self.hide(value)

    def hide(self, value: str) -> None:
        """Blank this too, however a server spells it back."""
        escaped, encoded = json.dumps(value)[1:-1], base64.b64encode(value.encode()).decode()
        found = {value, quote(value), quote(value, safe=""), quote_plus(value), escaped, encoded.rstrip("=")}
        found |= {spelling.replace("/", "\\/") for spelling in found}
        self._spellings = sorted({*self._spellings, *found}, key=len, reverse=True)

    def filled(self, text: str, *, in_url: bool = False) -> str:
        return _VARIABLE.sub(
            lambda name: quote(self.values[name[1]], safe="") if in_url else self.values[name[1]], text
        )

    def blanked(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, _HIDDEN)
        return text

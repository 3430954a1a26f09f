"""Hosted services. No URL in a reply is opened: each is made from the endpoint's own, so credentials stay there."""

import csv
import io
import json
import re
import time
from collections.abc import Iterator
from typing import Any

import httpx

from netmark.core.errors import NetmarkError
from netmark.models.libraries import imported
from netmark.verification.suspects.oracle import Refused, Unanswered
from netmark.verification.suspects.remote.batch import Batch
from netmark.verification.suspects.remote.protocols import ANY, Content, Protocol, instances, split, whole


class SageMaker(Protocol):
    """The body is whatever the endpoint's container reads."""

    takes = ANY
    batches = "strings", "columns", "numbers"

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        if not (region := self.endpoint.signing_region):
            raise NetmarkError("This URL does not show SageMaker's region. Give it, as in --set region=eu-west-1.")
        # botocore's own search for credentials would run programs that its files name, and ask the network.
        values = self.client.credentials.values
        secrets = values["AWS_ACCESS_KEY_ID"], values["AWS_SECRET_ACCESS_KEY"], values.get("AWS_SESSION_TOKEN")
        credentials = imported("botocore.credentials", "sagemaker").Credentials(*secrets)
        self.signer = imported("botocore.auth", "sagemaker").SigV4Auth(credentials, "sagemaker", region)
        self.client.authorise(self._signed, "They are AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN.")

    def _signed(self, request: httpx.Request) -> httpx.Request:
        """Anew for each attempt, since a signature holds the time."""
        if request.headers.get("Accept") == "*/*":
            request.headers["Accept"] = "application/json"
        headers = {name: value for name, value in request.headers.items() if name.startswith(("content-type", "x-amz"))}
        signed = imported("botocore.awsrequest").AWSRequest(request.method, str(request.url), headers, request.read())
        self.signer.add_auth(signed)
        request.headers.update(dict(signed.headers))
        return request

    def usual(self, batch: Batch) -> Iterator[Content]:
        if batch.kind == "files":
            yield from (whole(batch), whole(batch, f"application/x-{batch.form.media}"))
            return
        if batch.kind != "strings" and batch.array.ndim == 2:
            csv.writer(table := io.StringIO(), lineterminator="\n").writerows(batch.rows)
            yield {"content": table.getvalue().removesuffix("\n").encode(), "headers": {"Content-Type": "text/csv"}}
        if batch.kind == "columns":
            yield split(batch)
        for field in ("inputs", "instances") if batch.kind == "strings" else ("instances",):
            yield {"json": {field: batch.values}}
        yield {"json": batch.values}


class Vertex(Protocol):
    """AutoML's instances, and those of the prebuilt containers."""

    takes = ANY
    batches = "strings", "columns", "numbers"

    def usual(self, batch: Batch) -> Iterator[Content]:
        if batch.kind == "files":
            yield {"json": {"instances": [{"content": batch.values[0]}]}}
        for each in instances(batch):
            yield {"json": {"instances": each}}
        if batch.kind == "strings":
            yield {"json": {"instances": [{"content": text} for text in batch.values]}}
        elif batch.kind == "columns":  # AutoML takes numbers as strings
            rows = [{name: None if cell is None else str(cell) for name, cell in row.items()} for row in batch.records]
            yield {"json": {"instances": rows}}


class CustomVision(Protocol):
    takes = ("files",)

    def usual(self, batch: Batch) -> Iterator[Content]:
        yield {"files": {"imageData": batch.upload}}
        yield whole(batch, "application/octet-stream")


class Roboflow(Protocol):
    takes = ("files",)

    def usual(self, batch: Batch) -> Iterator[Content]:
        yield {"content": batch.values[0].encode(), "headers": {"Content-Type": "application/x-www-form-urlencoded"}}


class Replicate(Protocol):
    """A prediction is created, and looked up until it ends."""

    takes = "files", "strings", "columns"

    def usual(self, batch: Batch) -> Iterator[Content]:
        endpoint = self.endpoint
        name = endpoint.input or (batch.form.media if batch.kind == "files" else "text")
        given = batch.records[0] if batch.kind == "columns" else {name: batch.inline[0]}
        yield {"json": {"input": given | self.fields} | ({"version": endpoint.model} if endpoint.model else {})}

    def asked(self, content: Content, count: int) -> str:
        wait = {"Prefer": f"wait={max(1, min(60, int(self.endpoint.timeout / 2)))}"}
        body = super().asked(content | {"headers": wait}, count)
        deadline, nap = time.monotonic() + self.endpoint.patience, 0.05
        while (status := _field(body, "status")) in ("starting", "processing"):
            if time.monotonic() + (nap := min(2 * nap, 2)) > deadline:
                raise Unanswered(f"A prediction is still {status}, and patience is spent.")
            self.client.pace.sleep(nap)
            path = f"{self.url.path.partition('/v1/')[0]}/v1/predictions/{_name(body, 'id')}"
            body = self.client.text("GET", self.url.copy_with(path=path))
        if status != "succeeded":
            failure = Refused if status == "failed" else Unanswered
            raise failure(f"A prediction ended as {status!r:.40}: {_field(body, 'error')!r:.200}.")
        return body


class Gradio(Protocol):
    """A call joins the queue, and its result comes as a stream of events. A file is uploaded before that."""

    takes = "files", "strings", "columns"

    def usual(self, batch: Batch) -> Iterator[Content]:
        if batch.kind == "files":
            yield {"upload": batch.upload}
        else:
            yield {"json": {"data": batch.rows[0] if batch.kind == "columns" else batch.values}}
        if batch.kind == "columns":
            yield {"json": {"data": [{"headers": [*batch.columns], "data": batch.rows}]}}

    def asked(self, content: Content, count: int) -> str:
        path = self.url.path.rstrip("/")
        if upload := content.get("upload"):
            self.client.afford(count)
            url = self.url.copy_with(path=f"{path.rpartition('/call/')[0]}/upload")
            stored = _field(self.client.text("POST", url, files={"files": upload}), 0)
            content = {
                "json": {"data": [{"path": stored, "orig_name": upload[0], "meta": {"_type": "gradio.FileData"}}]}
            }
        event = _name(super().asked(content, count), "event_id")
        stream = self.client.text("GET", self.url.copy_with(path=f"{path}/{event}"))
        if not (end := re.search(r"^event: ?(complete|error)\r?\ndata: ?(.*?)\r?$", stream, re.MULTILINE)):
            raise Unanswered(f"The app's events ended without a result: {stream[-120:]!r}.")
        if end[1] == "error":
            raise Refused(f"The app reported an error: {end[2][:200]!r}.")
        return end[2]


def _field(body: str, name: str | int) -> Any:
    try:
        return json.loads(body)[name]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _name(body: str, field: str) -> str:
    """Of a job on the server. It goes into a URL's path."""
    if not (isinstance(name := _field(body, field), str) and re.fullmatch(r"[\w-]{1,200}", name, re.ASCII)):
        raise Unanswered(f"The reply {body[:120]!r} has no usable {field}. Check the URL and the protocol.")
    return name

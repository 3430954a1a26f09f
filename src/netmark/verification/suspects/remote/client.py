"""One HTTP request: paced, retried, capped in size and time, and kept to its own host."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx
import socksio
import tenacity

from netmark.core.errors import NetmarkError, first_line
from netmark.verification.suspects.oracle import Faltered, Refused, Unanswered
from netmark.verification.suspects.remote.endpoint import Credentials, Endpoint

_ABOUT_THE_INPUTS = 400, 406, 413, 415, 422
_PERHAPS_THE_INPUTS = 424, 500, 503
_HANDLER_FAILED = "Prediction failed"  # TorchServe says so with 503, which otherwise means that a server is not ready
_PASSING = 408, 425, 500, 502, 503, 504
_REDIRECTS = 3
_LOGGERS = "httpx", "botocore.auth"
MOST_REPLY = 100_000_000
"""Bytes for a whole batch, whose size the server may choose, unless `max_reply` itself is more."""


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.pace = endpoint, Pace(endpoint.rate)
        self._spent, self._lock = 0, threading.Lock()
        self.readable: Callable[[httpx.Response, bytes], bytes] = lambda _, body: body
        """Turns a reply into text, where a protocol has replies that are none."""
        self._remedy = "--set token_env=NAME sends $NAME as the token."
        bearer, variables = endpoint.authorising
        headers, parts = bearer | endpoint.headers, urlsplit(endpoint.url)
        query = [value or name for name, value in parse_qsl(parts.query, keep_blank_values=True)]
        fields = endpoint.model_dump_json(exclude={"classes"})
        self.credentials = Credentials(f"{fields} {bearer} {variables}", [*query, *endpoint.headers.values()])
        fill, auth = self.credentials.filled, None
        if parts.username is not None:
            auth = fill(unquote(parts.username)), fill(unquote(parts.password or ""))
            self.credentials.hide(":".join(auth))
        try:
            self.url = httpx.URL(fill(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), in_url=True))
        except (httpx.InvalidURL, UnicodeError):
            raise NetmarkError(f"{endpoint.shown} is not a valid URL. Check it.") from None
        self._http = http_client(
            self.url,
            auth=auth,
            # A compressed reply could unpack to any size.
            headers={"Accept-Encoding": "identity"} | {name: fill(value) for name, value in headers.items()},
            timeout=endpoint.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=endpoint.concurrency),
        )
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(self._blank_log)

    def authorise(self, signed: Callable[[httpx.Request], httpx.Request], remedy: str) -> None:
        self._http.auth, self._remedy = signed, remedy

    def has_header(self, name: str) -> bool:
        return name in self._http.headers

    def close(self) -> None:
        self._http.close()
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(self._blank_log)

    def text(self, method: str, url: httpx.URL, inputs: int = 0, **content: Any) -> str:
        """The body of a successful reply. Raises `Unanswered` if there is none."""
        request = self._http.build_request(method, url, **content)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, Unanswered) and error.passing),
            stop=tenacity.stop_after_attempt(1 + self.endpoint.retries),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=30, min=0.05),
            sleep=self.pace.sleep,
            reraise=True,
        )
        return retrying(self._attempt, request, inputs)

    def _attempt(self, request: httpx.Request, inputs: int) -> str:
        deadline, nap = None, 0.05
        while True:
            started = self.pace.turn()
            self._spend(inputs)
            response, body = self._exchange(request, inputs)
            if response.is_success:
                self.pace.speed_up()
                return body
            status, delay = response.status_code, retry_after(response.headers.get("Retry-After", ""))
            message = f"The server answered {status}: {' '.join(body.split())[:200]!r}."
            if status != 429 and not (status == 503 and (delay is not None or _HANDLER_FAILED not in body)):
                break
            deadline = deadline or started + self.endpoint.patience
            if status == 503 and delay is None:
                if time.monotonic() + (nap := min(2 * nap, 10)) > deadline:
                    raise Unanswered(f"{message} It is still not ready, and patience is spent.")
                self.pace.sleep(nap)
                continue
            delay = 1.0 if delay is None else delay
            if time.monotonic() + delay > deadline:
                raise Unanswered(f"{message} It asks for a wait of {delay:,.0f} s, and patience is spent.")
            self.pace.pause(delay)
            self.pace.slow_down(started)
        if response.is_redirect:
            raise Unanswered(f"The server answered {status}, a redirect that is not followed. Give the final URL.")
        if status in (401, 403):
            raise Unanswered(f"{message} Check the credentials. {self._remedy}")
        kind = Refused if status in _ABOUT_THE_INPUTS else Faltered if status in _PERHAPS_THE_INPUTS else Unanswered
        raise kind(message, passing=status in _PASSING)

    def afford(self, inputs: int) -> None:
        if self.endpoint.budget and self._spent + inputs > self.endpoint.budget:
            raise Unanswered(f"The budget of {self.endpoint.budget:,} queries is spent.")

    def _spend(self, inputs: int) -> None:
        """Every attempt counts, since a server may charge for those that fail."""
        with self._lock:
            self.afford(inputs)
            self._spent += inputs

    def _exchange(self, request: httpx.Request, inputs: int) -> tuple[httpx.Response, str]:
        most = min(self.endpoint.max_reply * max(1, inputs), max(self.endpoint.max_reply, MOST_REPLY))
        try:
            for _ in range(1 + _REDIRECTS):
                response, body = fetched(self._http, request, most, self.endpoint.timeout)
                after = response.next_request
                if not (after and after.method == request.method and _origin(after.url) == _origin(self.url)):
                    break
                request = after
        except (httpx.HTTPError, httpx.InvalidURL, socksio.SOCKSError) as error:
            cause = first_line(Exception(self.credentials.blanked(f"{type(error).__name__}: {error}")))
            raise Unanswered(f"The request to {self.endpoint.shown} failed ({cause}).", passing=True) from None
        return response, self.credentials.blanked(self.readable(response, body).decode(errors="backslashreplace"))

    def _blank_log(self, record: logging.LogRecord) -> bool:
        """httpx logs each URL, and botocore the headers that it signs."""
        record.msg, record.args = self.credentials.blanked(record.getMessage()), ()
        return True


def http_client(url: httpx.URL, **options: Any) -> httpx.Client:
    """A client for `url`, with the environment's proxies and certificates."""
    try:
        return httpx.Client(trust_env=not is_local(url), **options)
    except (ValueError, httpx.InvalidURL):  # their messages quote the proxy's URL, which may hold a password
        raise NetmarkError(
            "The proxy settings cannot be used. HTTP_PROXY, HTTPS_PROXY and ALL_PROXY each take a URL that starts with "
            "http://, https://, socks5:// or socks5h://, and NO_PROXY a list of hosts. Correct or unset them."
        ) from None
    except OSError as error:
        raise NetmarkError(
            f"The certificates cannot be read ({first_line(error)}). Check SSL_CERT_FILE and SSL_CERT_DIR."
        ) from None


def fetched(client: httpx.Client, request: httpx.Request, most: int, seconds: float) -> tuple[httpx.Response, bytes]:
    """A response and its body, within `seconds` in all: httpx limits only the wait for each next byte.

    A request that is given up on ends when its client is closed.
    """
    result: Future[tuple[httpx.Response, bytes]] = Future()

    def work() -> None:
        try:
            result.set_result((response := client.send(request, stream=True), _capped(response, most, seconds)))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([result], seconds).done:
        raise httpx.ReadTimeout("the reply came too slowly")
    return result.result()


def _capped(response: httpx.Response, most: int, seconds: float) -> bytes:
    """The body of a streamed response, which is then closed."""
    body, deadline = bytearray(), time.monotonic() + seconds
    try:
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise Unanswered("The server compressed its reply, although it was asked not to.")
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > most:
                raise Unanswered(f"The server's reply is larger than the limit (max_reply) of {most:,} bytes.")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("the reply came too slowly")
    finally:
        response.close()
    return bytes(body)


def is_local(url: httpx.URL) -> bool:
    """A proxy has no business with requests to this machine."""
    return url.host in ("127.0.0.1", "::1", "localhost")


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


_RECOVERY = 0.96  # of the gap between requests, for each one that succeeds
_LONGEST_GAP = 10.0


class Cancelled(Exception):
    """Another request has failed for good, or the user has interrupted."""


class Pace:
    """One rate limit for all workers. It halves when the server says so, and creeps back up."""

    def __init__(self, rate: float) -> None:
        self.cancelled = threading.Event()
        self._shortest = self._gap = 1 / rate
        self._next = self._slowed = 0.0
        self._queue, self._lock = threading.Lock(), threading.Lock()

    def turn(self) -> float:
        """Wait for a turn, and return its time."""
        with self._queue:
            while True:
                with self._lock:
                    wait = self._next - (now := time.monotonic())
                    if wait <= 0 and not self.cancelled.is_set():
                        self._next = now + self._gap
                        return now
                self.sleep(wait)

    def sleep(self, seconds: float) -> None:
        if self.cancelled.wait(seconds):
            raise Cancelled

    def pause(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)

    def slow_down(self, started: float) -> None:
        with self._lock:
            if started > self._slowed:  # requests that were already under way say nothing new
                self._gap, self._slowed = max(self._shortest, min(2 * self._gap, _LONGEST_GAP)), time.monotonic()

    def speed_up(self) -> None:
        with self._lock:
            self._gap = max(self._shortest, self._gap * _RECOVERY)


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for. It holds a number or an HTTP date."""
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    try:
        date = parsedate_to_datetime(header)
        return max(0.0, (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
    except (ValueError, OverflowError):
        return None

"""One request to a language model, through the provider's own SDK, tried again while the failure may pass."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from burnish.core.errors import BurnishError, summarize
from burnish.core.extras import imported
from burnish.core.progress import Progress
from burnish.explore import credentials

CHARACTERS_PER_TOKEN = 3  # low for code, so that an estimate errs on the side of the budget
_ATTEMPTS = 4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_LEAST_TIMEOUT_S = 10.0
_PASSING = (408, 409, 429)
_HOPELESS = {401: "Check {variable}.", 403: "Check {variable}.", 404: "Check the model's name and --llm-url."}


@dataclass(frozen=True)
class Endpoint:
    provider: str
    model: str
    url: str
    """Empty for the provider's own."""
    timeout_s: float = 300
    reply_tokens: int = 8192

    @classmethod
    def of(cls, llm: str, url: str | None, timeout_s: float = 300, reply_tokens: int = 8192) -> "Endpoint":
        """Nothing is sent anywhere unless the user has named a provider or a server."""
        prefix, colon, rest = llm.partition(":")
        is_named = bool(colon) and prefix in credentials.VARIABLES
        provider, model = (prefix, rest) if is_named else ("openai", llm)
        url = url or credentials.server_of(provider)
        if not model:
            raise BurnishError(f"--llm {llm!r} names no model. Write one, as in {provider}:NAME.")
        if not is_named and not url:
            raise BurnishError(
                f"--llm {llm} does not say where the model is. Write openai:{llm} or anthropic:{llm}, "
                "or name an OpenAI-compatible server with --llm-url."
            )
        if url and not _is_address(url):
            raise BurnishError("The server's address must start with http:// or https:// and name a host.")
        if not (key := credentials.key_of(provider)) and not url:
            raise BurnishError(f"{provider} needs a key. Set {credentials.VARIABLES[provider]}.")
        if key and not (key.isascii() and key.isprintable()):
            raise BurnishError(f"{credentials.VARIABLES[provider]} has a character that no key has. Set it anew.")
        if not timeout_s > 0:
            raise BurnishError(f"--llm-timeout is {timeout_s}. Give a positive number of seconds.")
        imported(provider, f"--llm {llm}")
        return cls(provider, model, url, timeout_s, reply_tokens)


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    """Of the prompt and the reply together."""
    cut_off: bool


class DeniedError(BurnishError):
    """The server refuses the key or does not know the model, so no other request would fare better."""


class UnansweredError(Exception):
    """The message says what the server did."""


class Chat:
    def __init__(self, endpoint: Endpoint, progress: Progress) -> None:
        self.endpoint, self._progress = endpoint, progress
        self._sdk = imported(endpoint.provider, "--llm")
        kind = self._sdk.OpenAI if endpoint.provider == "openai" else self._sdk.Anthropic
        # The SDKs' own retries know nothing of the budget. With a key given, they look for no other credentials.
        key = credentials.key_of(endpoint.provider) or "none"
        self._client = kind(api_key=key, base_url=endpoint.url or None, max_retries=0)

    def ask(self, system: str, prompt: str, most_tokens: int, seconds: float) -> Reply:
        """Raises `UnansweredError`, or `DeniedError`."""
        deadline, attempt = time.monotonic() + seconds, 0
        send = self._openai if self.endpoint.provider == "openai" else self._anthropic
        while True:
            pause_s, attempt = _FIRST_PAUSE_S * 2**attempt, attempt + 1
            timeout_s = min(self.endpoint.timeout_s, max(deadline - time.monotonic(), _LEAST_TIMEOUT_S))
            try:
                text, tokens, cut_off = send(system, prompt, most_tokens, timeout_s)
                estimate = len(system + prompt + text) // CHARACTERS_PER_TOKEN
                return Reply(credentials.scrubbed(text), tokens if tokens > 0 else estimate, cut_off)
            except self._sdk.APITimeoutError:
                failure = f"the server did not answer in {timeout_s:.3g} s"
            except self._sdk.APIConnectionError as error:
                failure = f"the server could not be reached ({summarize(error, 120)})"
            except self._sdk.APIStatusError as error:
                failure = self._passing_failure(error)
                with suppress(ValueError):
                    pause_s = min(max(0.0, float(error.response.headers.get("retry-after", ""))), _LONGEST_PAUSE_S)
            except (self._sdk.APIError, AttributeError, LookupError, TypeError, ValueError):
                failure = f"the server's reply is not in the format of {self.endpoint.provider}"
            failure = credentials.scrubbed(failure)
            if attempt == _ATTEMPTS or time.monotonic() + pause_s > deadline:
                raise UnansweredError(f"{failure}, in {attempt} attempt{'s' * (attempt > 1)}")
            self._progress(f"{failure}; trying again in {pause_s:g} s")
            time.sleep(pause_s)

    def _passing_failure(self, error: Any) -> str:
        """Raises for a status that another attempt would get too."""
        words = " ".join(credentials.scrubbed(error.response.text).split())[:200]
        failure = f"the server answered {error.status_code} ({words})"
        if fix := _HOPELESS.get(error.status_code):
            variable = credentials.VARIABLES[self.endpoint.provider]
            raise DeniedError(f"For {self.endpoint.model}, {failure}. {fix.format(variable=variable)}") from None
        if error.status_code < 500 and error.status_code not in _PASSING:
            raise UnansweredError(failure) from None
        return failure

    def _openai(self, system: str, prompt: str, most_tokens: int, timeout_s: float) -> tuple[str, int, bool]:
        # OpenAI's newer models take only the newer name of the limit, and some other servers only the older.
        is_other = self.endpoint.url and not (urlsplit(self.endpoint.url).hostname or "").endswith(".openai.com")
        done = self._client.chat.completions.create(
            model=self.endpoint.model,
            messages=[{"role": "system", "content": system}, {"role": "user", "content": prompt}],
            timeout=timeout_s,
            **{"max_tokens" if is_other else "max_completion_tokens": most_tokens},
        )
        choice, tokens = done.choices[0], _count(done.usage, "prompt_tokens", "completion_tokens")
        return choice.message.content or "", tokens, choice.finish_reason == "length"

    def _anthropic(self, system: str, prompt: str, most_tokens: int, timeout_s: float) -> tuple[str, int, bool]:
        done = self._client.messages.create(
            model=self.endpoint.model,
            system=system,
            messages=[{"role": "user", "content": prompt}],
            max_tokens=most_tokens,
            timeout=timeout_s,
        )
        text = "".join(block.text for block in done.content if block.type == "text")
        cut_off = done.stop_reason in ("max_tokens", "model_context_window_exceeded")
        return text, _count(done.usage, "input_tokens", "output_tokens"), cut_off


def _count(usage: object, *names: str) -> int:
    return sum(int(getattr(usage, name, 0) or 0) for name in names)


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False

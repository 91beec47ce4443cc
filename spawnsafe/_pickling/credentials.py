"""Keeps credentials out of files, where code that goes by value would bring them along unseen."""

from __future__ import annotations

import contextlib
import io
import os
import re
import types
from typing import Any

import psutil

from spawnsafe._pickling.converter import Unsendable
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.tracing_pickler import PickleFailure, TracingPickler

_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|TOKEN(?![A-Z])|WEBHOOK|CONNECTION_?STRING"
    r"|(API|ACCESS|ACCOUNT|PRIVATE|AUTH|LICENSE|SIGNING|ENCRYPTION)_?KEY"
    r"|(^|_)(PASS|PAT|AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|CREDS)$|_(PWD|PW)$"
)
# TOKEN_FILE and SECRET_NAME say where a credential is, and PAD_TOKEN belongs to a tokenizer.
_HARMLESS_NAME = re.compile(
    r"_(FILE|PATH|DIR|FOLDER|NAME|TYPE|MODE|COLUMN|FIELD|COUNT|LIMIT|LENGTH|SIZE)$|(^|_)(PAD|EOS|BOS|UNK|SEP|CLS|MASK)_TOKEN"
)
# OPENAI_KEY is a credential and SORT_KEY is none, so there the value decides.
_KEY_NAME, _KEY_VALUE = re.compile(r"KEY(_?\d+)?$"), re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{16,}")
_SECRET_VALUE = re.compile(r"(hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA|eyJ)[\w.-]{16,}$|.*PRIVATE KEY-----")
# Without a variable to go by, only the forms that services give their tokens count.
_TOKEN = re.compile(
    rb"(?:hf_|gh[opsu]_)[A-Za-z0-9]{30}|sk-[A-Za-z0-9]{48}|(?:github_pat_|sk-proj-|sk-ant-|glpat-|xox[abp]-\d)[\w-]{20}"
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
# A shorter value would be found by chance. Below the second length, it counts only as a whole string.
_SHORTEST, _SHORTEST_PART = 6, 8
_ENVIRON_CLASS = type(os.environ).__name__.encode()


class _Credential(Unsendable):
    def __init__(self, detail: str) -> None:
        super().__init__("credential")
        self.detail = detail


def pack_without_credentials(packer: Packer) -> Payload:
    """Pack for a file. Each credential that a function, class or module would bring is among the culprits."""
    payload = packer.pack()
    data = payload.stream.getvalue()
    present = dict.fromkeys(_TOKEN.findall(data), "what looks like an access token")
    named = ((value, name) for value, name in _credentials().items() if value in data)
    present |= {value: f"the credential in the environment variable {name}" for value, name in named}
    if payload.culprits or not (present or _ENVIRON_CLASS in data):
        return payload
    traced = packer.new_payload(io.BytesIO(), payload.converter.travelling)
    traced.tracer = search = _Search(traced, packer, present)
    search.write(packer.root)
    search.culprits = [failure for failure in search.culprits if search.is_leak(failure)]
    return traced if search.culprits else payload


def _credentials() -> dict[bytes, str]:
    """Return the names of the variables that hold credentials, by value."""
    variables = list(os.environ.items())
    with contextlib.suppress(psutil.Error):  # those that the process started with, since a program may remove one
        variables += psutil.Process().environ().items()
    found = {}
    for name, value in variables:
        secrets = [value.strip()] if _is_credential(name.upper(), value.strip()) else []
        for match in _URL_PASSWORD.finditer(value):
            secrets += [match[0], match[1]] if match[1] not in value.replace(f":{match[1]}@", "") else [match[0]]
        for secret in secrets:
            if len(secret) >= _SHORTEST and secret.upper() not in name.upper():  # as in POSTGRES_PASSWORD=postgres
                found[secret.encode("utf-8", "surrogatepass")] = name
    return found


def _is_credential(name: str, value: str) -> bool:
    if _HARMLESS_NAME.search(name):
        return False
    is_key = _KEY_NAME.search(name) and _KEY_VALUE.fullmatch(value)
    return bool(_SECRET_NAME.search(name) or is_key or _SECRET_VALUE.match(value)) and not os.path.exists(value)


class _Search(TracingPickler):
    """Takes `os.environ`, and each string that holds a credential, for a culprit."""

    def __init__(self, payload: Payload, packer: Packer, credentials: dict[bytes, str]) -> None:
        super().__init__(payload.stream, payload.converter, packer.persistent_id)
        self._credentials = credentials

    def is_leak(self, failure: PickleFailure) -> bool:
        """False for what the caller has put among the data, which `torch.save` writes too."""
        steps: list[ObjectPath] = []
        while step := steps[-1].parent if steps else failure.location:
            steps.append(step)
        if any(self._credential_in(step.key) for step in steps):  # the path would show it; the key is a culprit itself
            return False
        is_code = (issubclass(type(step.obj), types.FunctionType | types.ModuleType | type) for step in steps)
        return failure.subject is type(os.environ) or any(is_code)

    def _leaf(self, obj: Any) -> bool:
        detail = "the whole environment" if type(obj) is type(os.environ) else self._credential_in(obj)
        if detail is None:
            return super()._leaf(obj)
        self._unsendable[id(obj)] = PickleFailure(None, type(obj), _Credential(detail))
        return False

    def _credential_in(self, obj: Any) -> str | None:
        if type(obj) is not str and type(obj) is not bytes:
            return None
        data = obj.encode("utf-8", "surrogatepass") if type(obj) is str else obj
        for value, description in self._credentials.items():
            if value == data or (len(value) >= _SHORTEST_PART and value in data):
                return description
        return None

"""Keeping secrets out of what leanloop writes, since people publish runs and exports.

A value from the environment is written as its `${oc.env:NAME}` reference: see `references.py`.
A secret that was typed is known by its name or by its place in a URL, and is written as `***`.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

MASK = "***"
REFERENCE = re.compile(r"\$\{oc\.env:([^{}]+)\}")

_NAME = r"token|secret|passw(?:or)?d|passphrase|(?:api|access|secret|private)[_-]?key|authorization"
_SECRET_NAME = re.compile(rf"(?:{_NAME})$", re.IGNORECASE)
# A setting of such a name is often ordinary, but a URL's parameter or a command's option is not.
_LOOSE_NAME = rf"[\w.-]*(?:{_NAME}|key|sig|signature|auth|credentials?|pass|pwd)"
_USER = r"(?:\$\{[^}]*\}|[^/\s:@])*+"
_URL_PASSWORD = re.compile(rf"(?<=://){_USER}:(?!\d+[/?])(?P<secret>[^\s@]*(?:@[^\s/@]*)*)(?=@)")
_URL_TOKEN = re.compile(r"(?:(?<=https://)|(?<=http://))(?P<secret>[^/\s@]+)(?=@)")
# The whole query goes, because a signature's dates change with it.
_SIGNED_QUERY = re.compile(
    rf"(?<=\?)(?:[^\s'\"#?]*&)?{_LOOSE_NAME}=(?P<secret>[^\s'\"#&]+)[^\s'\"#]*", re.IGNORECASE
)
_OPTION = re.compile(
    rf"""((?<![\w.-])(?:{_LOOSE_NAME}["']?(?:=|:\ ?)|-{_LOOSE_NAME}\s+)(?:Bearer\ |Basic\ )?)
    (?!(?:true|false|null)\b)("[^"]*"|'[^']*'|[^\s]+)""",
    re.IGNORECASE | re.VERBOSE,
)

# What to write in place of each secret that this process has met.
_stand_ins: dict[str, str] = {}


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def may_be_secret(text: str) -> bool:
    """Not a seed, a rate or a short word, which also occur by chance in any text."""
    return len(text) > 5 and not (len(text) < 12 and re.fullmatch(r"[-+\d.e]+", text))


def remember(secret: str, stand_in: str = MASK) -> None:
    """From now on, `scrubbed` replaces it, also as `repr` spells it."""
    for spelling in (secret, repr(secret)[1:-1]):
        if stand_in != MASK or spelling not in _stand_ins:
            _stand_ins[spelling] = stand_in


def scrubbed(text: str) -> str:
    """For a log or a message, where nothing tells which part came from where."""
    if found := [secret for secret in list(_stand_ins) if secret in text]:
        longest_first = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        text = re.sub(longest_first, lambda match: _stand_ins[match[0]], text)
    return _without_credentials(text)


def masked(value: Any, name: str = "") -> Any:
    """Nested settings without the secrets that were typed. References stay."""
    if isinstance(value, dict):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return _mask(value, value) if value and is_secret_name(name) else _without_credentials(value)


def is_masked(value: Any, name: str = "") -> bool:
    """Whether `masked` has put a mask into this setting."""
    if isinstance(value, dict):
        return any(is_masked(item, str(key)) for key, item in value.items())
    if isinstance(value, list):
        return any(is_masked(item, name) for item in value)
    in_url = isinstance(value, str) and (f"://{MASK}@" in value or value.endswith(f"?{MASK}"))
    return in_url or (value == MASK and is_secret_name(name))


def comparable(value: Any) -> Any:
    """A form of stored settings that is the same whatever their secrets are."""
    if isinstance(value, dict):
        return masked({key: comparable(item) for key, item in value.items()})
    if isinstance(value, list):
        return [*map(comparable, value)]
    return masked(REFERENCE.sub(MASK, value)) if isinstance(value, str) else value


def masked_command(words: Sequence[str]) -> list[str]:
    """The shell has expanded `$HF_TOKEN` by now, so such variables are known by their values."""
    for name, value in os.environ.items():
        if re.search(r"(?i)token|secret|passw|_key$", name) and may_be_secret(value):
            remember(value)
    result = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if re.fullmatch(f"-{_LOOSE_NAME}", before, re.IGNORECASE) and not word.startswith("--"):
            word = _mask(word, word)
        elif equals and _OPTION.fullmatch(f"{name.lstrip('+')}={value.replace(' ', '')}"):
            word = f"{name}={_mask(value, value)}"
        # A word may hold a whole command, as after `sh -c`, or a dict of settings.
        result.append(_OPTION.sub(lambda m: m[1] + _mask(m[2], m[2]), scrubbed(word)))
    return result


def masked_hydra_node(hydra: dict[str, Any]) -> dict[str, Any]:
    """Hydra's record has the command line, and the values of the variables that it copies."""
    job = hydra["job"]
    overrides = {name: masked_command(words) for name, words in hydra["overrides"].items()}
    job = job | {
        "override_dirname": masked_command([job["override_dirname"]])[0],
        "env_set": job["env_set"] | {name: f"${{oc.env:{name}}}" for name in job["env_copy"]},
    }
    return dict(masked(hydra | {"overrides": overrides, "job": job}))


def _without_credentials(text: str) -> str:
    if "://" in text:
        for pattern in (_URL_PASSWORD, _URL_TOKEN, _SIGNED_QUERY):
            text = pattern.sub(lambda match: _mask(match[0], match["secret"]), text)
    return text


def _mask(text: str, secret: str) -> str:
    """What to write for a text that holds this secret."""
    if "${" in secret:
        return text
    if may_be_secret(secret):
        remember(secret)
    return MASK

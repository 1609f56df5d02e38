"""Keeping secrets out of what leanloop writes, since people publish runs and exports.

A value from the environment is written as its `${oc.env:NAME}` reference: see `references.py`.
A secret that was typed is known by its name or by its place in a URL, and is written as `***`.
Only a secret that is plainly a credential may change unnoticed, since any other may be a setting
that decides what a run learns.
"""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

MASK = "***"
REFERENCE = re.compile(r"\$\{oc\.env:([^{}]+)\}")

# A name is judged by its end. What these name is a credential, and so is all that is inside it.
_CREDENTIAL = re.compile(
    r"""(?:passw(?:or)?d|passphrase|secret|credentials?|authorization
    |(?:api|access|secret|private)[_-]?key(?:s|[_-]id)?|(?:hf|hub|api|auth|access)[_-]?token
    |db[_-]?pass|(?<![a-z])(?:pwd?|auth))(?:[_-]?value)?(?:$|\.(?!.*_target_$))""",
    re.IGNORECASE | re.VERBOSE,
)
# These are as often ordinary, as `pad_token` and `label_key` are, so the value decides.
_TOKEN = re.compile(r"(?i)tokens?(?:[_-]?value)?$")
_KEY = re.compile(r"(?i)(?:keys?|sig|signature)(?:[_-]?value)?$")
_IN_DOUBT = re.compile(r"(?i)(?:(?<![a-z])pass|(?:^|\.)-*token)(?:[_-]?value)?$")
_WORD = re.compile(r"[A-Z]?[a-z]{0,14}\d{0,4}|[A-Z]{1,12}")

_USER = r"(?:\$\{[^}]*\}|[^/\s:@])*+"
_URL_PASSWORD = re.compile(rf"(?<=://){_USER}:(?!\d+[/?])(?P<secret>[^\s@]*(?:@[^\s/@]*)*)(?=@)")
_URL_TOKEN = re.compile(r"(?:(?<=https://)|(?<=http://))(?P<secret>[^/\s@]+)(?=@)")
# The whole query goes, because a signature's dates change with it.
_SIGNED_QUERY = re.compile(
    r"(?i)(?<=\?)(?:[^\s'\"#?]*&)?[\w.-]*sig(?:nature)?=(?P<secret>[^\s'\"#&]+)[^\s'\"#]*"
)
_NAME = r"(?<![\w./-])(?P<name>[\w.-]++)"
_QUOTED = r""""[^"]*"|'[^']*'"""
# As in a connection string, a URL's query, an HTTP header or JSON.
_PAIR = re.compile(
    rf"""{_NAME}(?:\ ?=\ ?|":\ ?(?=")|:\ ?(?:Bearer|Basic)\ )
    (?=(?P<value>{_QUOTED}|\{{[^}}]*\}}|[^;='"\n]+(?=;)|(?:[^\s;&]|&(?![\w.-]+=))+))""",
    re.VERBOSE,
)
# As in a command for `sh -c`, or in a dict of overrides.
_OPTION = re.compile(
    rf"""(?=(?P<dash>-)?){_NAME}(?:["']?(?:=|:\ ?)|(?(dash)\s+(?!--)|(?!)))(?:Bearer\ |Basic\ )?
    (?=(?P<value>{_QUOTED}|\[[^\]]*\]|\S+))""",
    re.VERBOSE,
)
# As in `curl -u bob:PASSWORD`, but not `docker -u 0:0` or `python -u C:\x.py`.
_LOGIN = re.compile(
    r"""((?<!\S)(?:-u\s*|--[\w-]*user[=\s]\s*)["']?(?!\d+:|\w:[\\/])[\w.@-]+:)(\S+)"""
)
_MASK_IN_TEXT = re.compile(r"""(://|\?|\w\ ?=\ ?|":\ ?|Bearer\ |Basic\ )\*\*\*(?![*\w])""")

# What to write in place of each secret that this process has met.
_stand_ins: dict[str, str] = {}


def is_credential(name: str, value: Any) -> bool:
    """Whether a setting or a variable plainly only grants access, so that it may be rotated."""
    if not _is_filled(value) or (name.endswith("PWD") and os.path.isdir(str(value))):
        return False
    return bool(_CREDENTIAL.search(name) or (_TOKEN.search(name) and _looks_random(value)))


def is_secret(name: str, value: Any) -> bool:
    """Whether it may be a credential, so that it must not be written."""
    in_doubt = _IN_DOUBT.search(name) and isinstance(value, str) and _is_filled(value)
    return bool(
        is_credential(name, value) or in_doubt or (_KEY.search(name) and _looks_random(value))
    )


def may_be_secret(text: str) -> bool:
    """Not a seed, a rate or a short word, which also occur by chance in any text."""
    return len(text) > 5 and not (len(text) < 12 and re.fullmatch(r"[-+\d.e]+", text))


def remember(secret: str, stand_in: str = MASK) -> None:
    """From now on, `scrubbed` replaces it, also as `repr` spells it."""
    for spelling in (secret, repr(secret)[1:-1]):
        if stand_in != MASK or spelling not in _stand_ins:
            _stand_ins[spelling] = stand_in


def mask(secret: str) -> str:
    """What to write for it. An interpolation only says where the secret is."""
    if "${" in secret:
        return secret
    if may_be_secret(secret):
        remember(secret)
    return MASK


def scrubbed(text: str) -> str:
    """For a log or a message, where nothing tells which part came from where."""
    if found := [secret for secret in list(_stand_ins) if secret in text]:
        longest_first = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        text = re.sub(longest_first, lambda match: _stand_ins[match[0]], text)
    return _masked_text(text, is_secret)


def masked(value: Any, name: str = "", hides: Callable[[str, Any], bool] = is_secret) -> Any:
    """Nested settings without the secrets that were typed, which `scrubbed` then knows too."""
    if isinstance(value, dict):
        return {key: masked(item, f"{name}.{key}", hides) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name, hides) for item in value]
    if hides(name, value):
        return mask(str(value))
    return _masked_text(value, hides) if isinstance(value, str) else value


@cache
def slow_digest(text: str, salt: str) -> str:
    """It shows whether a secret has changed, and is too slow for trying many guesses."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), 600_000).hex()


def is_masked(value: Any, name: str = "") -> bool:
    """Whether `masked` has put a mask into this setting."""
    if isinstance(value, dict):
        return any(is_masked(item, f"{name}.{key}") for key, item in value.items())
    if isinstance(value, list):
        return any(is_masked(item, name) for item in value)
    if value == MASK:
        return any(pattern.search(name) for pattern in (_CREDENTIAL, _TOKEN, _KEY, _IN_DOUBT))
    return isinstance(value, str) and bool(_MASK_IN_TEXT.search(value))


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
    result, option = [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if word in ("Bearer", "Basic") and _CREDENTIAL.search(option):
            result.append(word)
            continue
        is_value = option and not re.fullmatch(r"--.*|-\w", word) and is_secret(option, word)
        if is_value:
            shown = mask(word)
        elif equals and re.fullmatch(r"[+\w.-]+", name) and is_secret(name.lstrip("+"), value):
            shown = f"{name}={mask(value)}"
        elif login := _LOGIN.fullmatch(f"{option} {word}"):
            shown = word.removesuffix(login[2]) + mask(login[2])
        else:
            shown = word
        # A word may hold a whole command, as after `sh -c`, or a dict of settings.
        shown = _LOGIN.sub(lambda match: match[1] + mask(match[2]), scrubbed(shown))
        result.append(_masked_pairs(shown, _OPTION, is_secret))
        if not (is_value and option.endswith("keys")):  # a list of them goes on
            option = word if re.fullmatch(r"-[\w.-]+", word) else ""
    return result


def _is_filled(value: Any) -> bool:
    return str(value).lower() not in ("", "true", "false", "null", "none")


def _looks_random(value: Any) -> bool:
    """Unlike `mean`, `<|endoftext|>` and `layer4.conv2`, which are made of words."""
    text = str(value)
    is_words = all(map(_WORD.fullmatch, re.findall(r"[A-Za-z0-9]+", text)))
    return isinstance(value, str) and len(text) > 7 and may_be_secret(text) and not is_words


def _masked_text(text: str, hides: Callable[[str, Any], bool]) -> str:
    if "://" in text:
        for pattern in (_URL_PASSWORD, _URL_TOKEN, _SIGNED_QUERY):
            text = pattern.sub(lambda m: MASK if mask(m["secret"]) == MASK else m[0], text)
    return _masked_pairs(text, _PAIR, hides)


def _masked_pairs(text: str, pattern: re.Pattern[str], hides: Callable[[str, Any], bool]) -> str:
    """The pattern only looks ahead at a value, since an ordinary one may hold further pairs."""
    kept, end = "", 0
    for match in pattern.finditer(text):
        value = match["value"]
        if value[0] not in "'\"":  # a quote at its end belongs to the text around the pair
            value = value.rstrip("'\"")
        if match.start() >= end and hides(match["name"], value):
            kept, end = kept + text[end : match.end()] + mask(value), match.end() + len(value)
    return kept + text[end:]

"""Takes passwords, signatures, tokens and keys out of an error's text or a line of source.

A secret is known by its place in a URL, by the name that it is given, by its form, or by being in a setting. Training
code speaks of tokens and keys all the time, so those two names mask a value only if it also looks like a credential.
Every pattern is bounded, since an error's text can be long.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable

MASK = "..."

_SHORTEST_SECRET = 8
# In random letters and digits, the runs of one kind are about two characters long. In CamelCase they are about five.
_LONGEST_RUN_IF_RANDOM = 3.0

_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase|code)|(^|[^a-z])((?-i:PASS)|pwd|pw)|secret|credentials?|authorization|cookie"
    r"|(api|app|access|account|auth|license|master|private|secret|session|signing|subscription)[_.-]?key"
    r"|(api|access|auth|bearer|refresh|security|session)[_.-]?token)\d?$",
    re.IGNORECASE,
)
_TOKEN_NAME = re.compile(r"(token|signature|(^|[^a-z])(sig|auth|jwt|hmac|sas|pat|pass))\d?$", re.IGNORECASE)
_KEY_NAME = re.compile(r"(key|^code)\d?$", re.IGNORECASE)

# name=value, "name": value, ["name"] = value, ("name", value), name: str = value and --name value.
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})"""
    r"""(?P<link>(?:\\?["'])?\]?(?::\ ?str)?\ {0,4}(?:==?|:)\ {0,4}|["'],\ {0,4}(?=["'])|\ {1,4})"""
)
_VALUE = re.compile(
    r"""[bfr]?(?P<quote>\\?["'])(?P<quoted>(?:(?!(?P=quote))(?:\\.|.)){1,4096})"""
    r"""|(?P<bare>[^\s"',;&<>(){}\[\]]{1,4096})"""
)
# Each marks what is to go as the group `secret`.
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,9}-----(?P<secret>[\w\s+/=\\:,]{1,16384})",
        r"://[^\s:/@\"']{0,256}:(?!\d{1,5}/)(?P<secret>[^\s\"']{1,256})@(?=[\w.\[{$-])",
        r"://(?P<secret>[^\s:/@\"']{16,256})[:@](?!\d{1,5}\b(?!\w))",
        r"\b(?:[Bb]earer|Basic|Token) {1,4}(?![a-z_]{1,15}(?![\w-]))(?P<secret>[\w.~+/=-]{8,4096})",
        r"(?:^|[\s\"'])(?:-u|--user)[\s\"',=]{1,4}[^\s:\"']{1,256}:(?P<secret>[^\s\"']{1,256})",
        r"(?i:auth|login)\w{0,20}(?: ?= ?)?\([^(),]{1,256}, ?(?P<quote>[\"'])(?P<secret>.{1,256}?)(?P=quote)",
        r"(?i:login)\((?P<quote>[\"'])(?P<secret>[^\"']{8,256})(?P=quote)\)",
        r"(?:/services/T\w{1,20}/B\w{1,20}/|/api/webhooks/\d{1,30}/|/bot\d{1,20}:)(?P<secret>[\w-]{8,256})",
        r"(?<![\w-])(?P<secret>(?:hf_|sk-|[spr]k_(?:live|test)_|gh[opusr]_|github_pat_|glpat-|xox[a-z]-|pypi-|npm_"
        r"|wandb_v1_|ya29\.|AIza)(?![a-z_-]{1,40}(?![\w-]))[\w-]{16,4096})",
        r"\b(?P<secret>A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,4096}\.[\w-]{4,8192}\.[\w-]{0,4096})",
    )
]
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")
_WORD_OR_BASE64 = re.compile(r"[A-Za-z0-9+/]{20,}={0,2}")
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_STRING_OR_COMMENT = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1?|#.*""")

_known: tuple[str, ...] = ()


def learn(urls: Iterable[str] = ()) -> None:
    """Notes the secrets in the environment and in these URLs. An error may quote any part of a URL."""
    global _known
    found = {value for name, value in os.environ.copy().items() if _is_secret_variable(name, value)}
    for url in urls:
        scheme, _, rest = url.partition("://")
        if scheme.startswith("http"):
            # The host's name is no secret.
            rest = re.sub(r"(^|(?<=@))[^/?@]*(?=[/?]|$)", "", rest, count=1)
        found.update(part for part in (url, *re.split(r"[/?&=:@]", rest)) if len(part) >= _SHORTEST_SECRET)
    if not found.issubset(_known):
        _known = tuple(sorted(found.union(_known), key=len, reverse=True))
        mask_source.cache_clear()


def mask(text: str) -> str:
    """Returns the text of an error or a message without its secrets."""
    return _mask_named_values(_mask_unnamed(text), in_code=False)


@functools.lru_cache(maxsize=1024)
def mask_source(line: str) -> str:
    """Returns a line of Python without its secrets. Only strings and comments can hold any."""
    line = _mask_named_values(_mask_forms(line), in_code=True)
    return _STRING_OR_COMMENT.sub(lambda match: mask(match[0]), line)


def _mask_unnamed(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, MASK)
    return _WORD_OR_BASE64.sub(_mask_random, _mask_forms(text))


def _mask_forms(text: str) -> str:
    for form in _FORMS:
        text = _without(text, [match.span("secret") for match in form.finditer(text)])
    return text


def _mask_random(match: re.Match[str]) -> str:
    text = match[0]
    # An AWS secret has 40 characters, and any base64 can have slashes, as a path does.
    is_base64 = text.endswith("=") or len(text) == 40
    if is_base64 and _is_random(text) and text != text.lower():
        return MASK
    spans = []
    for word in _LONG_WORD.finditer(text):
        # A folder is often named after a commit or a checksum.
        is_folder = text[: word.start()].endswith("/") and word[0] == word[0].lower()
        if _is_random(word[0]) and not is_folder:
            spans.append(word.span())
    return _without(text, spans)


def _mask_named_values(text: str, in_code: bool) -> str:
    spans: list[tuple[int, int]] = []
    for named in _NAME.finditer(text):
        name, link = named["name"], named["link"]
        is_masked = bool(spans) and named.start() < spans[-1][1]
        if is_masked or not any(kind.search(name) for kind in (_SECRET_NAME, _TOKEN_NAME, _KEY_NAME)):
            continue
        match = _VALUE.match(text, named.end())
        if match is None or (in_code and match["bare"]):
            continue
        group = "quoted" if match["quoted"] else "bare"
        value = match[group]
        if link.isspace() and not name.startswith("--"):
            # In a sentence, the word after "password" is seldom the password.
            is_secret = (group == "quoted" or _has_digit(value)) and _is_secret(name, value, is_quoted=False)
        elif "," in link and not name.startswith("--") and not name.isupper():
            # Two strings in a row are more often a list of names than a name and its value.
            is_secret = _has_digit(value) and _is_secret(name, value, is_quoted=False)
        else:
            is_secret = _is_secret(name, value, is_quoted=group == "quoted")
        if is_secret and value not in ("Bearer", "Basic", "Token", "None"):
            spans.append(match.span(group))
    return _without(text, spans)


def _is_secret(name: str, value: str, is_quoted: bool) -> bool:
    if _SECRET_NAME.search(name):
        return True
    if len(value) < _SHORTEST_SECRET or not re.fullmatch(r"[\w.~+/=%:-]+", value):
        return False
    if _TOKEN_NAME.search(name):
        return is_quoted or _has_digit(value) or len(value) >= 2 * _SHORTEST_SECRET
    if _KEY_NAME.search(name):
        # The keys of a state_dict and of a dict of metrics are short words with dots or underscores between them.
        longest = max(re.split(r"[._/]", value), key=len)
        return len(longest) >= 12 and _has_digit(longest)
    return False


def _is_secret_variable(name: str, value: str) -> bool:
    # PWD, and many a variable that ends in CREDENTIALS or KEY, holds a path.
    return len(value) >= _SHORTEST_SECRET and not value.startswith("/") and _is_secret(name, value, is_quoted=True)


def _is_random(word: str) -> bool:
    is_hexadecimal = len(word) >= 32 and re.fullmatch(r"[0-9a-fA-F]+", word) and not word.isdecimal()
    return bool(is_hexadecimal) or len(word) < _LONGEST_RUN_IF_RANDOM * len(_RUN.findall(word))


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    """Replaces each span with the mask. The spans are in order, and may overlap."""
    parts: list[str] = []
    position = 0
    for start, end in spans:
        if start >= position:
            parts += text[position:start], MASK
        position = max(position, end)
    return "".join(parts) + text[position:]

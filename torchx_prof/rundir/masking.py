"""Masks what looks like a credential in a command, so that a run folder and its report can be shared."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

MASK = "***"

# A name is judged by its words, in lower case and joined by spaces: `--hf_apiKey` is "hf api key".
_SECRET_ENDING = (
    r"(?:token|secret|password|passwd|passphrase|credentials?|authorization|cookie|signature|webhook"
    r"|(?:api|access|secret|private|wandb)key|\b(?:key|auth|pass|pw|pat|sig|dsn|creds))$"
)
_SECRET_ANYWHERE = r"secret|password|\b(?:api|access|private) ?keys?\b|\b(?:api|access|auth|hf|hub) tokens?\b"
_HARMLESS = (
    r"^no | (?:file|path|dir|name|env)$"
    r"|\b(?:pad|bos|eos|eod|eot|unk|sep|cls|mask|stop|start|end|special|image|per|max|min|new|next) token$"
    r"|\b(?:sort|text|label|target|input|output|image|data|json|metric|cache|group|column|prompt) key$"
    r"|\b(?:forward|backward|single|two|multi|per) pass$"
)
_TOKEN_SHAPES = (
    r"hf_[A-Za-z0-9]{20,}",
    r"gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}",
    r"sk-[\w-]{20,}|nvapi-[\w-]{20,}|wandb_v1_\w{20,}|local-[0-9a-f]{40}|dapi[0-9a-f]{32}",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}|AIza[\w-]{35}|ya29\.[\w-]{20,}|xox[a-z]-[\w-]{10,}",
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*-----|$)",
)
# In each, the first group stays and the rest of the match is the credential.
_IN_CONTEXT = (
    r"(://[^\s/:@]*:)(?!\d+/)[^\s@]{1,300}(?:@[^\s/@]*){0,5}(?=@)",
    r"(https?://)[\w-]{16,}(?=@)",
    r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]+",
    r"(\bBearer +|(?i:authorization): *(?:Basic|[Tt]oken) +)[\w.~+/=-]+",
    r"(\blogin +(?:--\w+ +)*)[0-9a-f]{40}\b",
    r"""((?<!\S)(?:-u|--user) +['"]?[\w.@-]+:)[^\s'"]+""",
    rf"()(?<![\w-])(?:{'|'.join(_TOKEN_SHAPES)})",
)
_NAME = r"[+~]*[\w.-]+"
# A name with what leads to its value: `name=`, `"name": ` or `--name `.
_NAMED = (
    r"""(?<![\w.+~-])(?:(?P<name>[+~]*[\w.-]+)(?:=|(?:\\?['"])?(?: = |:(?!/) *))"""
    r"""|(?P<flag>--?\w[\w.-]*)(?:['"],?)?(?:\\\n|\s)+)"""
)
# One word of a shell, with its quotes. In a list of settings, it ends where the next one begins.
_VALUE = r"""(?:\\"[^"]*\\"|"(?:\\.|[^"\\])*"|'[^']*'|\\.|,(?![\w.]+=|["'\s])|[^\s;&|,'"\\])*"""
_SHELL_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s;&|'"\\])+"""
_NO_CREDENTIAL = r"(?is)|true|false|none|null|--\w.*|-\w|(?:Bearer|Basic|token)"


def masked(command: Sequence[str]) -> list[str]:
    return [_masked_word(before, word) for before, word in zip(["", *command], command, strict=False)]


def names_credential(name: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = " ".join(re.findall(r"[a-z]+", spaced))
    return bool(re.search(f"{_SECRET_ENDING}|{_SECRET_ANYWHERE}", words)) and not re.search(_HARMLESS, words)


def _masked_word(before: str, word: str) -> str:
    if re.fullmatch(r"--?\w[\w.-]*", before) and _is_credential(before, word):
        return MASK
    name, _, value = word.partition("=")
    # A script may begin with an assignment, whose value is not the whole rest.
    is_script = re.fullmatch(r"-[a-z]*c|--wrap", before)
    if not is_script and re.fullmatch(_NAME, name) and _is_credential(name, value):
        return f"{name}={MASK}"
    context = f"{before} " if before in ("login", "-u", "--user") else ""
    return _masked_text(context + word).removeprefix(context)


def _is_credential(name: str, value: str) -> bool:
    return names_credential(name) and not re.fullmatch(_NO_CREDENTIAL, value)


def _masked_text(text: str) -> str:
    """For a word that may hold a script, a URL, JSON or a list of settings."""
    text = _with_quoted_words_masked(text)
    for pattern in _IN_CONTEXT:
        text = re.sub(pattern, rf"\1{MASK}", text)
    pieces, done = [], 0
    for named in re.finditer(_NAMED, text):
        name = named["name"] or named["flag"]
        if named.start() < done or text.startswith(MASK, named.end()) or not names_credential(name):
            continue
        value = re.compile(_VALUE).match(text, named.end())
        if value and _is_credential(name, value[0].strip("'\"")):
            pieces += [text[done : value.start()], MASK]
            done = value.end()
    return "".join([*pieces, text[done:]])


def _with_quoted_words_masked(script: str) -> str:
    """A quoted word may be one argument with spaces, or a script in its turn."""
    before = ""

    def replacement(match: re.Match[str]) -> str:
        nonlocal before
        previous, before = before, match[0]
        if match[0][0] not in "'\"" or len(words := shlex.split(match[0])) != 1:
            return match[0]
        hidden = _masked_word(previous, words[0])
        return match[0] if hidden == words[0] else shlex.quote(hidden)

    return re.sub(_SHELL_WORD, replacement, script)

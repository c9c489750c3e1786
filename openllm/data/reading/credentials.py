"""Private keys, and the tokens whose issuers give them a form of their own. A password has none, and is not found."""

import re
import string

# Each begins with fixed text, which `re` finds at the speed of a plain search.
FORMS = [
    re.compile(form, re.ASCII)
    for form in (
        # With its body: a program or a manual may well hold the first line alone.
        r"""PRIVATE KEY(?: BLOCK)?-----(?:\\[nr]|[\s"'+,#>]|[\w-]+: [^\n\\]{1,80}){1,80}+[A-Za-z0-9+/]{32}""",
        r"Private-Lines: \d+\s+[A-Za-z0-9+/]{32}",  # PuTTY
        r"AGE-SECRET-KEY-1[A-Z0-9]{58}",
        r"A[KS]IA(?<!\wA.IA)[A-Z0-9]{16}\b",  # AWS
        r"""secret_access_key["']?\s*[=:]\s*["']?[A-Za-z0-9+/]{40}""",
        r"""SECRET_ACCESS_KEY["']?\s*[=:]\s*["']?[A-Za-z0-9+/]{40}""",
        r"AIza(?<!\wAIza)[\w-]{35}(?![\w+/-])",  # Google
        r"gh(?:[pousr]_[A-Za-z0-9]{36})",
        r"github_pat_\w{50}",
        r"glpat-[\w-]{20}",
        r"hf_(?<!\whf_)[A-Za-z0-9]{34,40}\b",
        r"npm_[A-Za-z0-9]{36}\b",
        r"pypi-AgE[\w-]{50}",
        r"sk-(?<![\w-]sk-)(?:(?:ant|proj|svcacct|or)-[\w-]{32}|[A-Za-z0-9]{32})",  # OpenAI, Anthropic and others
        r"k_live_[A-Za-z0-9]{24}",  # Stripe
        r"xox[abeprs]-\d[A-Za-z0-9-]{20}",  # Slack
        r"hooks\.slack\.com/services/T\w+/B\w+/\w{24}",
        r"SG\.[\w-]{22}\.[\w-]{43}",  # SendGrid
    )
]
PLACEHOLDER = re.compile(r"EXAMPLE|xxxxx|XXXXX|00000000|(?i:your[_-])")
LONGEST = 500  # characters that a match needs, so texts that are searched in pieces overlap by this
TOKEN_LETTERS = (string.ascii_letters + string.digits + "_-+/").encode()
AS_RUNS = bytes(ord("a") if byte in TOKEN_LETTERS else ord(" ") for byte in range(256))
SHORTEST_RUN = b"a" * 20


def holds_secret(text: str) -> bool:
    if SHORTEST_RUN not in text.encode(errors="replace").translate(AS_RUNS):
        return False  # as for most prose, and ten times as quick
    return any(not PLACEHOLDER.search(found[0]) for form in FORMS for found in form.finditer(text))

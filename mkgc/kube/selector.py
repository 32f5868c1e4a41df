"""Validates the syntax of label selectors. The API server evaluates them."""

import re

LIMIT = 4096
LABEL_VALUE = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_KEY = rf"(?:(?=[^/]{{1,253}}/){_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{LABEL_VALUE}"
_VALUE = rf"\s*(?:{LABEL_VALUE}\s*)?"
_OPERATION = (
    rf"\s*(?:==?|!=){_VALUE}|\s*[<>]\s*\d{{1,18}}\s*|\s+(?:in|notin)\s*\({_VALUE}(?:,{_VALUE})*\)\s*|\s*"
)
_REQUIREMENT = re.compile(rf"\s*(?:!\s*{_KEY}\s*|{_KEY}(?:{_OPERATION}))", re.ASCII)
_COMMA_OUTSIDE_SET = re.compile(r",(?![^()]*\))")


def check_selector(selector: str) -> str:
    if len(selector) > LIMIT:
        raise ValueError(f"the selector exceeds the limit of {LIMIT} characters. Use fewer labels")
    for requirement in _COMMA_OUTSIDE_SET.split(selector) if selector.strip() else ():
        if not _REQUIREMENT.fullmatch(requirement):
            raise ValueError(
                f'"{requirement.strip()}" is not a label requirement. '
                "Use key, !key, key=value, key!=value, key in (a,b) or key notin (a,b)"
            )
    return selector.strip()

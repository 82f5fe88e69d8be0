"""Reduce Markdown and simple LaTeX to plain arithmetic, and hide code."""

import re

HIDDEN = "\ufffc"  # Stands for something that cannot be read, so that nothing beside it is.

_ARGUMENT = r"\{([^{}\n]{0,80})\}"
_REWRITES = [
    (r"(?s)(```|~~~).*?(\1|\Z)|<code>.{0,2000}?</code>", "\n"),
    (r"<<[^<>\n]{1,200}>>", ""),  # GSM8K's notes repeat the calculation beside them.
    (r"`[^`\n]{1,500}`|https?://\S+", HIDDEN),
    (r"(?m)^[ \t]{0,12}(?:[-*•>]|#{1,6}|\d{1,3}[.)])[ \t]+", ""),
    (r"(?<![\d)])(?<![\d)] )\*\*|\*\*(?! ?[\d(])|(?<== )\*\*", ""),
    (r"\\[()\[\]]|\$\$|\\(?:left|right|displaystyle)\b|\\[,!]|&(?=\s?(?:=|\\approx))", ""),
    (r"\\(?:begin|end)\{[a-z*]+\}|\\\\", "\n"),
    (r"(?<!\\)\$(?! ?[\d.])", ""),
    (r"\\([%$*])", r"\1"),
    (r"\{,\}", ","),
    (r"\\(?:times|cdot)(?![a-z])|[\u00d7\u00b7\u2217\u22c5]", "*"),
    (r"\\div(?![a-z])|÷", "/"),
    (r"\\approx(?![a-z])", "≈"),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\[ ;:]|\\q?quad\b|[\u00a0\u2009\u202f]", " "),
    ("\u2212", "-"),
    (r"(?<=\d)-(?=(?:inch|foot|mile|ounce|pound|gallon|lit(?:er|re)|met(?:er|re))\b)", " "),
    # Innermost first, so each of these runs once for each level of nesting.
    *[
        (rf"\\(?:text|textbf|mathrm|mathbf|boxed){_ARGUMENT}", r"\1"),
        (rf"\^{_ARGUMENT}", r"^(\1)"),
        (r"(?<=\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
        (rf"\\[dt]?frac{_ARGUMENT}{_ARGUMENT}", r"((\1)/(\2))"),
    ]
    * 3,
    (r"\(\(\s?(\d+)\s?\)/\(\s?(\d+)\s?\)\)", r"(\1/\2)"),
    (r"\n\s{0,40}(?=[=≈])", " "),
]
_COMPILED = [(re.compile(pattern), plain) for pattern, plain in _REWRITES]


def plain_text(reply: str) -> str:
    for pattern, plain in _COMPILED:
        reply = pattern.sub(plain, reply)
    return reply

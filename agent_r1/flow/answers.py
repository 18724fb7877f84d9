"""Extracting a reply's final answer from plain text, Markdown or LaTeX. Nothing is evaluated."""

import re
import unicodedata
from decimal import Context, Decimal

MAX_ANSWER_CHARACTERS = 500
TAG = re.compile(r"<((?:final[_ ])?answer)>((?:(?!<\1>).)*?)</\1>", re.IGNORECASE | re.DOTALL)
BOX_MARK = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{|[{}]")
HASHES = re.compile(r"####\s*([^\n#]*)")
STATEMENT = re.compile(
    r"""(?P<final>final[ _])?(?<![a-z<])answer(?:[ ]to[ ](?:the|this|your)[ ]\w+)?[*_"]{0,3}[ ]?
        (?:(?P<verb>is|(?:would|should|will|must)[ ]be)\b[*_]{0,3}:?|[:=：]|(?=\n))
        (?:[*_]{1,3}(?=\s))?(?:\s|\\\[|\$\$|```[a-z]*)*(?=(?P<line>[^\n]{0,500}))""",
    re.IGNORECASE | re.VERBOSE,
)
STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:bf|it|rm|sf|tt)|mbox|boldsymbol|bm|emph|underline|num|boxed|fbox)"
    r"\s?\{((?:[^{}]|\{[^{}]*\})*)\}"
)
SPACING = re.compile(r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|q?quad)(?![a-z])|\\[,;:! ()\[\]]|~")

NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])[-−])?  # After a digit, a letter or a bracket, a dash is no sign.
        [$€£]?
        (?P<digits>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)? | [0-9]+(?:\.[0-9]+)? | (?<![\w.])\.[0-9]+)
        (?:(?:[ ](?P<part>[0-9]{1,2}))?/(?P<divisor>[1-9][0-9]*))?""",
    re.VERBOSE,
)
"""The pattern of a number as people write it."""
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9}
SCALE = re.compile(rf"(?:(?<=[0-9])[eE]| ?[×x*] ?10\^)\{{?([-+]?[0-9]{{1,2}})\b\}}?| ({'|'.join(SCALES)})\b")
SPELLINGS = [
    (r"\{,\}|,\\!|(?<=[0-9])(?:\\[,; ]|[\u00a0\u2009\u202f'’])(?=[0-9]{3}(?![0-9]))", ","),
    (r"(?<=[0-9]) ?(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
    (r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}|\\[dt]?frac ?([0-9])([0-9])", r"\1\3/\2\4"),
    (r"(?<=[a-z}])(?:\^\{?[23]\}?|[²³])", ""),
    (r"\\times|\\cdot", "×"),
    (r"\\div", "÷"),
    (r"\\approx|≈", "="),
    (r"(?<![\w)] )–(?=\$?[0-9])", "-"),
    (r"<<[^<>\n]*>>", ""),
]
SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
WORDS = {word: value for value, word in enumerate(f"{SMALL} seventeen eighteen nineteen".split())} | {
    word: 10 * value
    for value, word in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
}
ASIDE = re.compile(r"(?<=[\w.$%*]) +\((?:[^()\n]|\([^()\n]*\))*\)(?! *[-+*/×÷=] *[$(0-9])")
EXPLANATION = re.compile(r"[.,;:!] |\s(?:[-–—] [a-z]|(?:because|since|as|which|where|when|if|not)\b)")
OPERATION = re.compile(r"[0-9)] ?(?:[-+*×÷^]| [x/] ) ?[$({]?[0-9]|\\sqrt|√|\\pi|\\[dt]?frac")
ALTERNATIVES = re.compile(r"([0-9][0-9.,/]{0,20}) or \$?([0-9][0-9.,/]{0,20})[\s.*$]*$")
LEAD_IN = re.compile(r"(?:[\W_]|sqrt|[dt]?frac|about|approximately|exactly|USD|[a-z] ?=)*", re.IGNORECASE)
NUMBERED_HEADING = re.compile(r"[*\s]*[0-9]{1,2}[.):] \**[A-Z].*\n\s*\S")
BOLD = re.compile(r"\*\*([^*\n]+)\*\*")


def marked_answer(reply: str) -> str | None:
    """The content of the <answer> tag or \\boxed{} that opens last."""
    return max(_marks(reply), default=(0, None))[1]


def stated_answer(reply: str) -> str | None:
    """The rest of the line after the last "Answer:" or "the answer is"."""
    return next((found["line"] for found in reversed(list(STATEMENT.finditer(reply)))), None)


def without_latex(text: str) -> str:
    """The text without the LaTeX commands that only style or space it."""
    for _ in range(3):
        text = STYLED.sub(r"\1", text)
    return re.sub(r"\\(?=[$%&#_])", "", SPACING.sub(" ", text))


def final_number(reply: str) -> Decimal | None:
    """The reply's final number: the last marked one, else the stated answer, else a bold one, else the last.

    A bold one must be on the last line that has a number. "18 or 20" and a sum that was not worked out are no number.
    """
    lines = [
        (found.start(), found[1])
        for found in HASHES.finditer(reply)
        if _opens_with_number(found[1]) and not NUMBERED_HEADING.match(reply, found.start(1))
    ]
    for _, marked in sorted([*_marks(reply), *lines], reverse=True):
        if NUMBER.search(answer := _in_figures(marked)):
            return _sole_number(answer)
    text = _plain(reply)
    for stated in reversed(list(STATEMENT.finditer(text))):
        # A bare "Answer:" may also open the working.
        is_last_word = stated["final"] or stated["verb"] or "=" not in text[stated.end() + len(stated["line"]) :]
        answer = _in_figures(stated["line"])
        is_last_word = is_last_word and not NUMBERED_HEADING.match(text, stated.end())
        if is_last_word and _opens_with_number(answer) and not OPERATION.search(_without_remarks(answer)):
            return _sole_number(answer)
        if NUMBER.search(answer):
            break
    return _last_number(text)


def _marks(reply: str) -> list[tuple[int, str]]:
    spans = [(found.start(), *found.span(2)) for found in TAG.finditer(reply)]
    open_braces = []
    for mark in BOX_MARK.finditer(reply):
        if mark[0] != "}":
            open_braces.append(mark)
        elif open_braces and (opening := open_braces.pop())[0] != "{":
            spans.append((opening.start(), opening.end(), mark.start()))
    return [(place, reply[start:end]) for place, start, end in sorted(spans)[-20:]]


def _plain(text: str) -> str:
    for pattern, plain in SPELLINGS:
        text = re.sub(pattern, plain, text)
    text = re.sub("[¼-¾⅐-⅞０-９．－]", lambda found: unicodedata.normalize("NFKC", found[0]), without_latex(text))
    return text.replace("⁄", "/")


def _in_figures(answer: str) -> str:
    """The answer with its number in plain digits, also where it is written as "1 250" or "twenty-one"."""
    answer = re.sub(r"(?<=[0-9]) (?=[0-9]{3}(?![0-9/]))", ",", _plain(answer.strip()[-MAX_ANSWER_CHARACTERS:]))
    if NUMBER.search(answer):
        return answer
    values: list[int] = []
    for word in re.findall("[a-z]+", answer.lower()):
        if word in WORDS:
            values.append(WORDS[word])
        elif values and word in SCALES:
            scale = 10 ** SCALES[word]
            values = [*(each for each in values if each >= scale), scale * sum(v for v in values if v < scale)]
        elif word in ("or", "half", "third", "thirds", "quarter", "quarters", "point"):
            return answer
        elif word != "and":
            break
    return str(sum(values)) if values else answer


def _opens_with_number(line: str) -> bool:
    """Whether the line begins with a number, unlike the Markdown heading "#### Step 3"."""
    line = _in_figures(line)
    found = NUMBER.search(line)
    return bool(found and LEAD_IN.fullmatch(line[: found.start()]))


def _without_remarks(answer: str) -> str:
    first = NUMBER.search(answer)
    start = first.end() - 1 if first else 0
    return answer[:start] + EXPLANATION.split(ASIDE.sub("", answer[start:]))[0]


def _sole_number(answer: str) -> Decimal | None:
    if not _opens_with_number(answer) or "\n" in answer:
        return _last_number(answer)
    sides = [side for side in _without_remarks(answer).split("=") if NUMBER.search(side)]
    result = next((side for side in reversed(sides) if not OPERATION.search(SCALE.sub("", side))), "")
    return None if _hedges(result) else _value(NUMBER.search(result))


def _last_number(text: str) -> Decimal | None:
    for line in reversed(text.splitlines()):
        if NUMBER.search(line):
            line = line[-MAX_ANSWER_CHARACTERS:]
            bold = [each for each in BOLD.findall(line) if _opens_with_number(each)]
            if len(bold) == 1:
                return _sole_number(bold[0])
            # In "3 boxes (of 4 eggs)" the brackets hold a remark, and in "a dozen (12)" the answer.
            said = shorter if NUMBER.search(shorter := ASIDE.sub("", line)) else line
            powers = [range(*found.span()) for found in SCALE.finditer(said)]
            numbers = [each for each in NUMBER.finditer(said) if not any(each.start() in power for power in powers)]
            return None if _hedges(said) or not numbers else _value(numbers[-1])
    return None


def _hedges(text: str) -> bool:
    found = ALTERNATIVES.search(text)
    return bool(found and _value(NUMBER.search(found[1])) != _value(NUMBER.search(found[2])))


def _value(number: re.Match[str] | None) -> Decimal | None:
    if number is None:
        return None
    # Without traps, a quotient of a million digits is infinite instead of an error.
    exact, value = Context(traps=[]), Decimal(number["digits"].replace(",", ""))
    if number["part"]:
        value = exact.add(value, exact.divide(Decimal(number["part"]), Decimal(number["divisor"])))
    elif number["divisor"]:
        value = exact.divide(value, Decimal(number["divisor"]))
    if scale := SCALE.match(number.string, number.end()):
        value = exact.scaleb(value, SCALES.get(scale[2]) or int(scale[1]))
    return value.copy_negate() if number["minus"] else value

"""Tell a row's layout by its columns, and turn it into a pair or a bare prompt."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from autorule.core.conversation import Turn
from autorule.core.errors import UsageError
from autorule.core.files import digest
from autorule.core.readers.cells import decoded, leads, number, plain
from autorule.data import columns, pairing, winners
from autorule.data.columns import Row
from autorule.data.pairing import make_pair
from autorule.data.pairs import (
    Dropped,
    Example,
    PreferencePair,
    is_transcript,
    prompt_of,
    to_continuation,
    to_messages,
    to_prompt,
)
from autorule.data.prompts import ADDED_TO_A_PROMPT, PROMPTS, exchange, prompt_in, with_system
from autorule.data.winners import AmbiguousError, WinnerColumn, by_margin, by_scores, two_readings
from autorule.rules.checklists import Checklist, joined, to_checklist

PROMPTS_ONLY = "prompts only"
UNPAIRED = "prompts only, from replies labelled good or bad"
UNPAIRED_ADVICE = (
    "these rows label single replies good or bad, and are no pairs. GRPO can train on their "
    "prompts, and `autorule score --map response=COLUMN` can judge their replies. To find or audit "
    "rules, pair a good reply with a bad one to the same prompt."
)

_WINNERS = (
    "winner", "label", "preference", "preferred", "preferred_text", "preferred_response", "choice",
    "better", "best", "better_response", "better_response_id", "vote", "chosen", "selected",
)  # fmt: skip
_WON_AND_LOST = (
    ("chosen", "rejected", ""),
    ("chosen_response", "rejected_response", "TRL, standard"),
    ("response_chosen", "response_rejected", "TRL, standard"),
    ("chosen_messages", "rejected_messages", "LLaMA-Factory, v1"),
    ("messages", "rejected_messages", "ms-swift"),
    ("response", "rejected_response", "ms-swift"),
    ("preferred_output", "non_preferred_output", "OpenAI DPO"),
    ("preferred_completion", "non_preferred_completion", "OpenAI DPO"),
)
_REPLY = "(?:response|output|text|answer|completion|reply|option|summary|candidate|conversation)"
_FIRST_SIDE = re.compile(rf"((?:{_REPLY}_?|model_)?)(a|0|1|left)((?:_{_REPLY})?)")
_OTHER_SIDE = {"a": "b", "0": "1", "1": "2", "left": "right"}
_NOT_RENAMED = ("a_wins", "b_wins", "tie", "rules", "group")

_STRENGTHS = ("overall_preference", "preference_strength")
_RATINGS = (
    ("chosen_score", "rejected_score"),
    ("chosen_rating", "rejected_rating"),
    ("rating_chosen", "rating_rejected"),
)
_PICKS = ("pairwise", "choices")
_GOOD_OR_BAD = {"label", "kto_tag", "is_good", "thumbs_up"}
_HELPSTEER_TURN = re.compile(r"\s*<extra_id_1>(?:Assistant|User)\n")


class RowReader:
    """Reads the rows of one source. `mapping` is the user's `--map`."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self._paths = {k: v for k, v in mapping.items() if k not in _NOT_RENAMED}
        self._winners = WinnerColumn(mapping)
        self._group_path, self._has_groups = mapping.get("group"), False
        self.layouts: Counter[str] = Counter()
        self.unused = columns.Unused()
        self._checklist_path, self._has_checklists = mapping.get("rules"), False
        self.checklists: dict[str, Checklist] = {}  # By the hash of their prompt.

    def __call__(self, raw: Any, where: str) -> Example:
        if not isinstance(raw, dict):
            raise UsageError(f"{where}: expected an object with prompt, chosen and rejected.")
        row = self._renamed(raw)
        if is_watched := self.unused.rows < columns.WATCHED_ROWS:
            row = watched = columns.Watched(row)
        if not (found := self._layout(row)):
            raise self._no_layout(raw, where)
        name, convert = found
        self.layouts[name] += 1
        if winners.is_marked_tied(row):
            raise Dropped("tied")
        example = convert(row, where)
        if (prompt := with_system(prompt_of(example), row, where)) is not prompt_of(example):
            is_pair = isinstance(example, PreferencePair)
            example = replace(example, prompt=prompt) if is_pair else prompt  # type: ignore[type-var]
        if self._checklist_path:
            self._note_checklist(example, columns.look_up(row, self._checklist_path), where)
        if is_watched:
            self.unused.note(raw, watched.read | self._mapped_columns, _texts(example))
        return example

    def group(self, raw: Row) -> str | None:
        """The row's cell in the column that `--map group` names."""
        if not self._group_path:
            return None
        cell = columns.look_up(columns.by_plain_names(raw), self._group_path)
        self._has_groups |= cell is not columns.ABSENT
        if cell is columns.ABSENT or cell is None:
            return None
        return (
            str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
            or None
        )

    def rank_header(self, names: Sequence[str]) -> int:
        row = self._renamed(dict.fromkeys(names))
        if not (found := self._layout(row)):
            return 0
        return 1 if found[1] is _bare_prompt else 2 + any(name in row for name in PROMPTS)

    def settle(self) -> bool:
        """After the last row. True if the rows must be read again."""
        named = (self._checklist_path, self._has_checklists), (self._group_path, self._has_groups)
        for path in (path for path, is_found in named if path and not is_found):
            raise UsageError(f"--map names {path}, which no row has. Check it.")
        return self._winners.settle()

    @property
    def _mapped_columns(self) -> set[str]:
        paths = filter(None, (*self._paths.values(), self._checklist_path, self._group_path))
        return {plain(n) for path in paths for n in (path, *columns.steps(path)[:1])}

    def _no_layout(self, raw: Row, where: str) -> UsageError:
        row = columns.by_plain_names(raw)
        if _is_unpaired(row):
            return UsageError(f"{where}: {UNPAIRED_ADVICE}")
        absent = [p for p in self._paths.values() if columns.look_up(row, p) is columns.ABSENT]
        lack = (
            f"--map names {', '.join(absent)}, which is not there" if absent else "no layout fits"
        )
        return UsageError(
            f"{where}: found the columns {', '.join(map(str, raw)):.300}, and {lack}. Name "
            "them, as in --map prompt=COLUMN --map chosen=COLUMN --map rejected=COLUMN, or "
            "with response_a, response_b and winner. A nested field is data.answers.0.text."
        )

    def _note_checklist(self, example: Example, cell: Any, where: str) -> None:
        """Rows with one prompt share their rules. They are sorted, so row order changes nothing."""
        self._has_checklists |= cell is not columns.ABSENT
        if cell is not columns.ABSENT and (own := to_checklist(cell, where)):
            key = digest(prompt_of(example))
            both = joined(self.checklists.get(key, ()), own, where)
            self.checklists[key] = tuple(sorted(both, key=lambda rule: rule.id))

    def _renamed(self, raw: Row) -> Row:
        row = columns.by_plain_names(raw)
        if "annotations" in row:
            row |= _label_studio(row)
        if not self._paths:
            return row
        mapped = {field: columns.look_up(row, path) for field, path in self._paths.items()}
        if any(value is columns.ABSENT for value in mapped.values()):
            return {}
        if "prompt" in mapped:  # It is the whole prompt.
            row = {name: cell for name, cell in row.items() if name not in ADDED_TO_A_PROMPT}
        return row | {field: decoded(value) for field, value in mapped.items()}

    def _layout(self, row: Row) -> tuple[str, Callable[[Row, str], Example]] | None:
        has = row.keys()
        if not self._paths.keys() & {"response_a", "response_b", "winner", "responses"}:
            for won, lost, name in _WON_AND_LOST:
                if has >= {won, lost}:
                    return name or _chosen_layout(row), partial(_won_and_lost, won, lost)
            if has >= {"messages", "rejected_response"}:
                return "ms-swift", _swift
            if has >= {"prompt", "response_a", "response_b", "winner_model_a", "winner_model_b"}:
                return "arena votes", _arena_sheet
            if has >= {"output_1", "output_2", "preference"} and has & {"annotator", "generator_1"}:
                return "AlpacaEval annotations", _alpaca_eval
            if has >= {"context", "response1", "response2", "overall_preference"}:
                return "HelpSteer3", partial(_helpsteer, ("response1", "response2"))
        if sides := _sides(tuple(has)):
            if sides[0] == "conversation_a" and "winner" in has:
                return "MT-Bench or arena votes", self._vote
            if has & set(_WINNERS) or _score_columns(has, sides):
                is_llmbar = has >= {"input", "output_1", "label"}
                name = "Label Studio" if "annotations" in has else "side by side"
                return "LLMBar" if is_llmbar else name, partial(self._sheet, sides)
            if has & set(_STRENGTHS):
                if sides[0].endswith("1"):
                    return "HelpSteer2", partial(_helpsteer, sides)
                return "side by side", partial(self._sheet, sides)
        elif has & {*PROMPTS, "messages"} and (replies := winners.ranked_column(row)):
            return "ranked replies", partial(_ranked, replies)
        elif has & {"prompt", "instruction", "turns"} and not has & {"chosen", "rejected"}:
            return UNPAIRED if _is_unpaired(row) else PROMPTS_ONLY, _bare_prompt
        return None

    def _vote(self, row: Row, where: str) -> PreferencePair:
        sides = "conversation_a", "conversation_b"
        first_won = self._winners.first_won(row, "winner", sides, where)
        a, b = (_until_turn(to_messages(row[s], "user", where), row.get("turn")) for s in sides)
        return _ordered(None, a, b, first_won, where)

    def _sheet(self, sides: tuple[str, str], row: Row, where: str) -> PreferencePair:
        named = ["winner"] if "winner" in row else [name for name in _WINNERS if name in row]
        if not (named or _score_columns(row, sides)):
            named = [name for name in _STRENGTHS if name in row]
        if len(named) > 1:
            raise AmbiguousError(
                f"{where}: the winner could be in {' or '.join(named)}. "
                "Say which with --map winner=COLUMN."
            )
        if named:
            first_won = self._winners.first_won(row, named[0], sides, where)
        else:
            a, b = (row[name] for name in _score_columns(row, sides))
            first_won = by_scores(a, b, where)
        return _ordered(prompt_in(row, where), row[sides[0]], row[sides[1]], first_won, where)


@lru_cache(maxsize=64)
def _sides(names: tuple[str, ...]) -> tuple[str, str] | None:
    """Two columns that hold the replies, such as `response_a` and `response_b`."""
    matches = [match for name in names if (match := _FIRST_SIDE.fullmatch(name))]
    found = [
        (match[0], other)
        for match in matches
        if (other := match[1] + _OTHER_SIDE[match[2]] + match[3]) in names
        and (match[1] != "model_" or match[3])  # `model_a` alone holds a name.
    ]
    return min(found, key=lambda pair: pair[0] != "response_a", default=None)


def _score_columns(present: Collection[str], sides: tuple[str, str]) -> list[str]:
    marks = [re.sub(rf"_?{_REPLY}_?|model_", "", side) for side in sides]
    options = ([f"{stem}_{mark}" for mark in marks] for stem in ("score", "rating"))
    return next((names for names in options if all(name in present for name in names)), [])


def _chosen_layout(row: Row) -> str:
    if "conversations" in row:
        return "LLaMA-Factory, sharegpt"
    if "instruction" in row and "prompt" not in row:
        return "LLaMA-Factory, alpaca"
    if "score_chosen" in row:
        return "UltraFeedback"
    if row.keys() >= {"chosen_model", "subset"}:
        return "RewardBench"
    if is_transcript(row["chosen"]):
        return "hh-rlhf transcripts"
    form = "conversational" if isinstance(row["chosen"], list) else "standard"
    return f"TRL, {form}" + ("" if row.keys() & set(PROMPTS) else ", implicit prompt")


def _ordered(prompt: Any, a: Any, b: Any, first_won: bool, where: str) -> PreferencePair:
    return make_pair(prompt, a, b, where) if first_won else make_pair(prompt, b, a, where)


def _won_and_lost(won: str, lost: str, row: Row, where: str) -> PreferencePair:
    scores = row.get("score_chosen"), row.get("score_rejected")
    if None not in scores and leads(*scores) and not by_scores(*scores, where):
        raise Dropped("with a lower score for the chosen reply")
    if any(leads(*map(row.get, names)) == {0} for names in _RATINGS if names[0] in row):
        raise Dropped("tied")
    return make_pair(prompt_in(row, where), *winners.one_of_each(row[won], row[lost]), where)


def _helpsteer(sides: tuple[str, str], row: Row, where: str) -> PreferencePair:
    """A negative strength is for the first response."""
    first_won = not by_margin(number(next(row[name] for name in _STRENGTHS if name in row)))
    prompt = row["context"] if "context" in row else prompt_in(row, where)
    if isinstance(prompt, str) and len(turns := _HELPSTEER_TURN.split(prompt)) > 1:
        prompt = [m for at in range(0, len(turns), 2) for m in exchange(*[*turns, ""][at : at + 2])]
        prompt = prompt[: len(turns)]
    return _ordered(prompt, row[sides[0]], row[sides[1]], first_won, where)


def _swift(row: Row, where: str) -> PreferencePair:
    """The conversation ends with the chosen reply."""
    *prompt, chosen = to_continuation(row["messages"], f"{where}, messages")
    return make_pair(prompt, [chosen], row["rejected_response"], where)


def _ranked(name: str, row: Row, where: str) -> PreferencePair:
    return make_pair(prompt_in(row, where), *winners.best_and_worst(row, name, where), where)


def _label_studio(row: Row) -> Row:
    """A task's own fields, and as its winner the commonest of its annotations' choices."""
    if not (isinstance(row.get("data"), dict) and isinstance(row["annotations"], list)):
        return {}
    fields, votes = columns.by_plain_names(row["data"]), Counter[str]()
    with suppress(AttributeError, LookupError, TypeError):
        for annotation in (each for each in row["annotations"] if not each.get("was_cancelled")):
            results = [each for each in annotation["result"] if each["type"] in _PICKS]
            for result in sorted(results, key=lambda each: each["type"] != "pairwise")[:1]:
                pick = result["value"].get("selected") or result["value"]["choices"][0]
                shown = [plain(name) for name in result.get("to_name", "").split(",")]
                if pick in ("left", "right") and len(shown) == 2 and fields.keys() >= {*shown}:
                    pick = shown[pick == "right"]
                votes[pick] += 1
    most = [pick for pick, count in votes.items() if count == max(votes.values())]
    return {**fields, "winner": "tie" if len(most) > 1 else next(iter(most), None)}


def _is_unpaired(row: Row) -> bool:
    replies = {"completion", "response", "output", "answer", "messages", "conversations"}
    return bool(row.keys() & _GOOD_OR_BAD and row.keys() & replies)


def _texts(example: Example) -> list[str]:
    return example.texts if isinstance(example, PreferencePair) else [m["content"] for m in example]


def _alpaca_eval(row: Row, where: str) -> PreferencePair:
    """From 1 for the first output to 2 for the second. Its older files write a tie as 0."""
    preference = number(row["preference"])
    if preference == 0 and "generator_1" in row:
        preference = 1.5
    if preference is not None and not 1 <= preference <= 2:
        raise two_readings(where, "preference", row["preference"])
    first_won = by_margin(None if preference is None else 1.5 - preference)
    return _ordered(prompt_in(row, where), row["output_1"], row["output_2"], first_won, where)


def _arena_sheet(row: Row, where: str) -> PreferencePair:
    """Each text cell is a JSON list, with an item for each turn."""

    def turns(cell: Any) -> list[Any]:
        try:
            items = json.loads(cell) if isinstance(cell, str) else cell
        except (ValueError, RecursionError):
            items = None
        return [item or "" for item in items] if isinstance(items, list) else [cell]

    def conversation(name: str) -> list[dict[str, Any]]:
        exchanges = zip(turns(row["prompt"]), turns(row[name]), strict=False)
        return [message for each in exchanges for message in exchange(*each)]

    a, b = number(row["winner_model_a"]), number(row["winner_model_b"])
    first_won = by_margin(None if a is None or b is None else a - b)
    return _ordered(None, conversation("response_a"), conversation("response_b"), first_won, where)


def _until_turn(messages: Sequence[Turn], turn: Any) -> list[Turn]:
    """MT-Bench stores both turns even where the vote was on the first."""
    replies = [at for at, message in enumerate(messages) if message.is_policy]
    voted = replies[: int(number(turn) or len(replies))]
    return list(messages[: voted[-1] + 1] if voted else messages)


def _bare_prompt(row: Row, where: str) -> Example:
    turns = row.get("turns")
    text = turns[0] if isinstance(turns, list) and turns else prompt_in(row, where)
    prompt = to_prompt((pairing.is_templated(text) and pairing.conversation(text)) or text, where)
    if not any(message["content"].strip() for message in prompt):
        raise Dropped("with an empty prompt")
    return prompt

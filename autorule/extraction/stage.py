"""The extract stage: sample training pairs, run the three steps, write the rule file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autorule.core.config import Config, ExtractConfig
from autorule.core.errors import AutoRuleError, UsageError, count_incomplete
from autorule.core.files import digest, write_jsonl
from autorule.core.logs import logger, process_count
from autorule.core.resources import Template
from autorule.core.run import Fingerprint, Run, StageFolder
from autorule.data import PreferencePair, Splits
from autorule.extraction.merge import Candidate, contradictions, merge
from autorule.extraction.parsing import is_copied, restatements
from autorule.extraction.teacher import Request, Row, Teacher, extract, reason, reason_request
from autorule.judge.backends.statements import with_prompt_if_needed
from autorule.llm import Generation
from autorule.rules.rule import Rule, rule_id
from autorule.rules.ruleset import Provenance, RuleSet


class NoRulesError(AutoRuleError):
    """The teacher answered, and nothing in its answers made a rule."""


class Extracted(NamedTuple):
    pairs: int
    answers: int
    chains: int
    disputed: int
    candidates: int
    rules: int
    dropped_copied: int
    dropped_rare: int
    calls: int
    prompt_tokens: int
    output_tokens: int
    failed_reason: int
    failed_extract: int
    failed_merge: int = 0
    failed_contradict: int = 0
    failed_kinds: int | None = None


class Extraction:
    def __init__(
        self, config: Config, splits: Splits, run: Run, folder: Path | None = None
    ) -> None:
        folder = folder or run.stage("extract").path
        self._config, self._splits, self._folder = config, splits, folder
        self._pairs = {pair.id: pair for pair in _sample(splits, config.extract, config.seed)}
        stage = StageFolder(folder)
        earlier = stage.recorded().get("settings", {}).get("prompts", {})
        self._finished_prompts = earlier if stage.finished else {}
        self._teacher = Teacher(
            config.teacher,
            config.hardware,
            config.seed,
            config.extract.max_failed,
            earlier.values(),
        )
        self._prompts = {
            f"{self._teacher.style}/{step}": each for step, each in self._teacher.prompts.items()
        }
        if config.extract.kinds:
            if self._teacher.style != "reasoning":
                raise UsageError("extract.kinds needs a teacher that takes the reasoning prompts.")
            self._prompts["reasoning/kinds"] = Template("reasoning/kinds")
        # A small teacher says much that is noise, and seldom says the same noise twice.
        self._min_support = config.extract.min_support or (
            2 if self._teacher.style == "small" else 1
        )

    def fingerprint(self) -> Fingerprint:
        config, teacher = self._config, self._teacher
        prompts = self._prompt_hashes()
        if self._finished_prompts:  # A release's new prompts undo no finished work. Edits do.
            edited = {
                name: each.hash for name, each in self._prompts.items() if not each.is_bundled
            }
            prompts = self._finished_prompts | edited
        return Fingerprint(
            settings={
                "extract": config.extract.changed("max_failed"),
                "teacher": config.teacher.outcome_settings(),
                "prompts": prompts,
            },
            inputs={"pairs": digest(list(self._pairs))},
            models={"teacher": teacher.identity},
            seed=config.seed,
        )

    def execute(self) -> Extracted:
        try:
            return self._extract()
        finally:  # Calls cost money whether or not they led to rules.
            self._teacher.report_use()

    def _extract(self) -> Extracted:
        settings, teacher, folder = self._config.extract, self._teacher, self._folder
        if process_count() > 1:
            raise UsageError(
                "Extraction runs in one process. Run `autorule extract` with the same config and "
                "--out first, then launch this command again."
            )
        teacher.introduce()
        if len(self._pairs) < settings.pairs:
            logger.info(f"Only {len(self._pairs)} training pairs are eligible; using them all.")
        pairs = list(self._pairs.values())
        write_jsonl(folder / "pairs.jsonl", ({"pair": p.id, **p.columns} for p in pairs))
        chains = reason(teacher, self._requests(), folder / "chains.jsonl")
        if settings.source == "chain" and (bare := sum(not row["chain"] for row in chains)):
            logger.info(
                f"{bare} of {len(chains)} answers had no reasoning chain; using their explanations."
            )
        disputed = [row for row in chains if row.get("disputed")]
        self._list_disputed(disputed, len(chains))
        accepted = [row for row in chains if not row.get("disputed")]
        rows = extract(teacher, accepted, settings.source, folder / "candidates.jsonl")

        found = [Candidate(text, frozenset([row["pair"]])) for row in rows for text in row["rules"]]
        general = self._without_copies(found)
        merged = merge(teacher, general, settings, self._min_support, folder / "merges.jsonl")
        supported = [rule for rule in merged if len(rule.pairs) >= self._min_support]
        kept = self._without_copies(supported)
        copied = len(found) - len(general) + len(supported) - len(kept)
        rare = len(merged) - len(supported)
        seldom = f", {rare} found in fewer than {self._min_support} pairs" if rare else ""
        tally = (
            f"{len(found)} candidates gave {len(kept)} rules. "
            f"Dropped: {copied} that copied a pair's words{seldom}."
        )
        if not kept:
            raise NoRulesError(
                f"No rules were found. {tally}\nUse more --pairs or a stronger --teacher. "
                f"Its answers are in {folder}."
            )
        logger.info(tally)
        if len(kept) > settings.max_rules:
            logger.warning(
                f"merging left {len(kept)} rules, above extract.max_rules ({settings.max_rules}). "
                "All are kept. Prune the file, or use a stronger --teacher."
            )
        opposed = contradictions(teacher, [rule.text for rule in kept], folder / "merges.jsonl")
        answers = {
            "answers": len(chains),
            "chains": sum(bool(row["chain"]) for row in chains),
            "disputed": len(disputed),
        }
        rule_set = self._rule_set(kept, rows, opposed, answers)
        (self._with_kinds(rule_set) if settings.kinds else rule_set).save(folder / "rules.yaml")
        if not count_incomplete():  # Merges of what an outage had left are of no more use.
            teacher.journal.tidy()
        return Extracted(
            len(pairs), **answers, candidates=len(found), rules=len(kept),
            dropped_copied=copied, dropped_rare=rare, **teacher.journal.used, **teacher.failures,
        )  # fmt: skip

    def _requests(self) -> list[Request]:
        thinking = self._config.reward.include_thinking
        return [reason_request(self._teacher, p, thinking) for p in self._pairs.values()]

    def _list_disputed(self, rows: Sequence[Row], total: int) -> None:
        file = self._folder / "disputed.jsonl"
        listed = [
            {"pair": row["pair"], **self._pairs[row["pair"]].columns, "why": row["explanation"]}
            for row in rows
        ]
        write_jsonl(file, listed)
        if rows:
            logger.info(
                f"The teacher disputes {len(rows)} of {total} labels, which give no rules: {file}"
            )
        if len(rows) > total / 2:
            logger.warning(
                "most labels are disputed. Check with `data inspect` that they are not swapped."
            )

    def _without_copies(self, rules: Sequence[Candidate]) -> list[Candidate]:
        """A rule file can be shared only if it holds none of the pairs' text."""
        return [
            rule
            for rule in rules
            if not is_copied(
                rule.text, (text for id_ in rule.pairs for text in self._pairs[id_].texts)
            )
        ]

    def _with_kinds(self, rule_set: RuleSet) -> RuleSet:
        """Prohibitions become penalties, and rules gain conditions. If it fails, none changes."""
        texts = [rule.text for rule in rule_set.rules]

        def read(_: Request, answer: Generation) -> Row:
            return {"restated": restatements(answer.text, len(texts))}

        request = Request(
            {"rules": texts}, self._prompts["reasoning/kinds"].messages(rules=texts), "[]"
        )
        file = self._folder / "merges.jsonl"
        (row,) = self._teacher.ask("kinds", [request], read, file, is_optional=True)
        rules = list(rule_set.rules)
        for each in row["restated"] if row else ():
            at = each["number"] - 1
            fault = {"kind": "penalty", "text": each["fault"]} if "fault" in each else {}
            rules[at] = rules[at].model_copy(update={**fault, "when": each.get("when")})
        return rule_set.model_copy(update={"rules": tuple(rules)})

    def _prompt_hashes(self) -> dict[str, str]:
        return {name: prompt.hash for name, prompt in self._prompts.items()}

    def _rule_set(
        self,
        rules: Sequence[Candidate],
        rows: Sequence[Row],
        opposed: Sequence[tuple[str, str]],
        answers: Row,
    ) -> RuleSet:
        sources: set[Any] = {row["source"] for row in rows}
        provenance = Provenance(
            dataset=self._splits.name,
            dataset_revision=self._splits.revision,
            teacher=self._teacher.identity,
            source=sources.pop() if len(sources) == 1 else "mixed",
            pairs=len(self._pairs),
            prompts=self._prompt_hashes(),
            seed=self._config.seed,
            contradictions=tuple((rule_id(first), rule_id(second)) for first, second in opposed),
            incomplete=count_incomplete() or None,
            **answers,
        )
        return RuleSet(
            name=self._splits.name,
            provenance=provenance,
            rules=tuple(
                with_prompt_if_needed(
                    Rule(id=rule_id(rule.text), text=rule.text, pairs=tuple(sorted(rule.pairs)))
                )
                for rule in rules
            ),
        )


def _sample(splits: Splits, settings: ExtractConfig, seed: int) -> Sequence[PreferencePair]:
    limit = settings.max_pair_chars
    splits.require_pairs("Extraction")
    if not (sample := splits.train.sample(settings.pairs, seed, limit)):
        raise UsageError(f"No training pair fits extract.max_pair_chars ({limit}). Raise it.")
    return sample.pairs

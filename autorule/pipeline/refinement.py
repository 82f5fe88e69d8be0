"""The select stage with a teacher, who studies the pairs that rules miss, or names directions."""

from dataclasses import replace

from autorule.core.config import Config
from autorule.core.logs import logger
from autorule.core.run import Fingerprint, Run
from autorule.data import Split, Splits
from autorule.extraction.naming import Namer
from autorule.extraction.stage import Extraction, NoRulesError
from autorule.rules import Rule, RuleSet
from autorule.selection.stage import DiscoveringSelection, Selected, Selection


def has_teacher(config: Config) -> bool:
    return bool(config.teacher.model or config.teacher.url)


def build(config: Config, splits: Splits, run: Run) -> "RefinedSelection | DiscoveringSelection":
    if not config.select.discover:
        return RefinedSelection(config, splits, run)
    calls = run.stage("select").path / "names.jsonl"
    return DiscoveringSelection(
        config, splits, run, Namer(config, calls) if has_teacher(config) else None
    )


class RefinedSelection:
    def __init__(self, config: Config, splits: Splits, run: Run) -> None:
        self._config, self._splits, self._run = config, splits, run
        self._selection = Selection(config, splits, run)
        self._teaching = None
        if config.select.refine:
            self._teaching = Extraction(config, splits, run, run.stage("select").path).fingerprint()

    def fingerprint(self) -> Fingerprint:
        own, teaching = self._selection.fingerprint(), self._teaching
        train = {"train": self._splits.train.hash}
        return own.extended(teaching.settings, train, teaching.models) if teaching else own

    def execute(self) -> Selected:
        added = 0
        for number in range(1, self._config.select.refine + 1):
            if not (mistakes := self._selection.mistakes(self._config.extract.pairs)):
                logger.info(f"Round {number}: no mistaken training pair is left.")
                break
            logger.info(
                f"Round {number}: the teacher studies {len(mistakes)} pairs that the rules miss."
            )
            proposed = self._extract(mistakes, number)
            kept = self._selection.consider(proposed)
            logger.info(f"Round {number}: {len(kept)} of {len(proposed)} proposed rules help.")
            added += len(kept)
        return self._selection.execute()._replace(added=added if self._teaching else None)

    def _extract(self, mistakes: Split, number: int) -> tuple[Rule, ...]:
        folder, splits = self._run.refinement_round(number), replace(self._splits, train=mistakes)
        try:
            Extraction(self._config, splits, self._run, folder).execute()
        except NoRulesError:
            return ()
        return RuleSet.load(folder / "rules.yaml").rules

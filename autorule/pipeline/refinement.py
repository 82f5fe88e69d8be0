"""Select with refinement: show the teacher the pairs that the rules get wrong, round by round."""

from dataclasses import replace

from autorule.audit import Selection
from autorule.core.config import Config
from autorule.core.logs import say
from autorule.core.run import Recipe, Run
from autorule.data import Split, Splits
from autorule.extraction import Extraction, NoRulesError
from autorule.rules import Rule, RuleSet


class RefinedSelection:
    def __init__(self, config: Config, splits: Splits, run: Run) -> None:
        self._config, self._splits, self._run = config, splits, run
        self._selection = Selection(config, splits, run)
        self._teaching = Extraction(config, splits, run.stage("select").path).recipe()

    def recipe(self) -> Recipe:
        teaching, train = self._teaching, {"train": self._splits.train.hash}
        return self._selection.recipe().extended(teaching.settings, train, teaching.models)

    def execute(self) -> dict[str, int]:
        added = 0
        for number in range(1, self._config.select.refine + 1):
            if not (mistakes := self._selection.mistakes(self._config.extract.pairs)):
                say(f"Round {number}: no mistaken training pair is left.")
                break
            say(f"Round {number}: the teacher studies {len(mistakes)} pairs that the rules miss.")
            proposed = self._extract(mistakes, number)
            kept = self._selection.consider(proposed)
            say(f"Round {number}: {len(kept)} of {len(proposed)} proposed rules help.")
            added += len(kept)
        return {**self._selection.execute(), "added": added}

    def _extract(self, mistakes: Split, number: int) -> tuple[Rule, ...]:
        folder = self._run.refinement_round(number)
        try:
            Extraction(self._config, replace(self._splits, train=mistakes), folder).execute()
        except NoRulesError:
            return ()
        return RuleSet.load(folder / "rules.yaml").rules

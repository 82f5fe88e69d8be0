"""`autorule rules`."""

import json
from typing import Annotated

import typer

from autorule.cli import display, options
from autorule.core.errors import UsageError
from autorule.core.logs import logger
from autorule.rules import ruleset
from autorule.rules.ruleset import changes_between

app = typer.Typer(name="rules", no_args_is_help=True, help="Read rule files.")


@app.command("list")
def list_rule_sets() -> None:
    """List the versions under ./rules, and the bundled ones."""
    rows = []
    for path in ruleset.known_files():
        try:
            rule_set = ruleset.RuleSet.load(path)
        except UsageError as error:
            logger.warning(str(error))
            continue
        place = (
            f"./{ruleset.LOCAL_RULES}" if path.is_relative_to(ruleset.LOCAL_RULES) else "bundled"
        )
        rows.append(
            [f"{path.parent.name}/{path.name}", str(len(rule_set.rules)), rule_set.hash, place]
        )
    display.print_table(["File", "Rules", "Hash", "Where"], rows)


@app.command()
def show(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A rule file, or a rule set's name.")],
    as_json: options.AsJson = False,
) -> None:
    """Print a rule file."""
    if as_json:
        rule_set = ruleset.RuleSet.load(file)
        print(json.dumps({**rule_set.model_dump(mode="json"), "hash": rule_set.hash}, indent=2))
    else:
        display.print_rules(ruleset.find(file))


@app.command()
def diff(
    old: Annotated[str, typer.Argument(metavar="A", help="The earlier rule file.")],
    new: Annotated[str, typer.Argument(metavar="B", help="The later one.")],
) -> None:
    """Show the rules that were added, dropped, reworded and reweighted."""
    if changes := changes_between(ruleset.RuleSet.load(old), ruleset.RuleSet.load(new)):
        rows = [[change.kind, change.text, change.detail] for change in changes]
        display.print_table(["Change", "Rule", "Detail"], rows)
    else:
        print("The rules are the same.")

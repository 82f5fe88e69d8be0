"""Extract rules from several data sets or with several teachers, and list what is unique to each.

The first teacher merges all the sets' rules. A merged rule that came from one set is unique to it.
"""

import argparse
from collections import Counter
from pathlib import Path

from matplotlib.figure import Figure

from autorule import extract_rules
from autorule.core.config import Config
from autorule.core.files import safe_name, write_atomic
from autorule.core.schema import parse_assignments
from autorule.extraction.merge import Candidate, merge
from autorule.extraction.teacher import Teacher


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", default="paper.yaml", help="quickstart.yaml is the CPU scale")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--datasets", nargs="+", default=["ultrafeedback", "mt-bench"])
    parser.add_argument("--teachers", nargs="+", default=[None])
    parser.add_argument("--out", type=Path, default=Path("runs/studies/rules"))
    args = parser.parse_args(arguments)

    base, configs = Config.load(args.config, parse_assignments(args.set)), {}
    for dataset in args.datasets:
        for teacher in args.teachers:
            name = safe_name("-".join(Path(part).name for part in (dataset, teacher) if part))
            settings = {"data.source": dataset, "teacher.model": teacher or base.teacher.model}
            configs[name] = base.with_values({**settings, "out": args.out / name})
    rules = [
        Candidate(rule.text, frozenset([name]))
        for name, config in configs.items()
        for rule in extract_rules(config.data.source, config=config, out=config.out).rules
    ]
    first = next(iter(configs.values()))
    unlimited = first.extract.model_copy(update={"max_rules": len(rules)})
    teacher = Teacher(first.teacher, first.hardware, first.seed, first.extract.max_failed)
    merged = merge(teacher, rules, unlimited, 1, args.out / "merges.jsonl")

    found_in = {rule.text: " and ".join(sorted(rule.pairs)) for rule in merged}
    rows = sorted((where, text.replace("|", r"\|")) for text, where in found_in.items())
    table = "| Found in | Rule |\n|---|---|\n" + "".join(f"| {a} | {b} |\n" for a, b in rows)
    write_atomic(args.out / "table.md", table)
    counts, figure = Counter(found_in.values()), Figure((7, 3), layout="constrained")
    figure.add_subplot(xlabel="Rules found there alone").barh([*counts], [*counts.values()])
    figure.savefig(args.out / "plot.png", dpi=90)
    print(table)


if __name__ == "__main__":
    main()

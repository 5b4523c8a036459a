"""`trajframe check`."""

from pathlib import Path
from textwrap import fill
from typing import Any

import typer

from trajframe.cli import options
from trajframe.cli.options import Option, SourceArgument, passes_on, titled
from trajframe.cli.output import print_json, print_result
from trajframe.errors import counted, printable

EXAMPLE = "trajframe check runs/untrained --env CartPole-v1"


@passes_on(
    **titled(
        "What to check against",
        policy=Option(Path, "Check that the logprobs are this policy's.", metavar="RUN_OR_FILE"),
        env=Option(str, "Take the spaces and time limit from this environment.", metavar="ID"),
        env_args=options.ENV_ARGS,
    ),
    **options.READING,
)
def command(source: SourceArgument, *, as_json: bool, **keywords: Any) -> None:
    """Find faults in rollouts, ours or anyone's. Exits with 1 if any is an error."""
    from trajframe import check

    findings = check(source, **keywords).to_dicts()
    severities = [finding["severity"] for finding in findings]
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            print_result(_paragraph(finding), "")
        counts = {name: severities.count(name) for name in ("error", "warning")}
        print_result(", ".join(counted(number, name) if number else f"no {name}s" for name, number in counts.items()))
    if "error" in severities:
        raise typer.Exit(1)


def _paragraph(finding: dict[str, Any]) -> str:
    place = ", ".join(f"{name} {finding[name]}" for name in ("run", "episode", "step") if finding[name] is not None)
    if finding["count"] > 1 and finding["step"] is not None:
        place = f"{finding['count']:,} times, first in {place}"
    lines = [f"{finding['severity']} [{finding['finding']}]: {finding['message']}"]
    lines += [
        f"  {label}: {text}"
        for label, text in [("where", place), ("file", finding["file"]), ("remedy", finding["remedy"])]
        if text
    ]
    whole_words: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(fill(printable(line), 80, subsequent_indent="    ", **whole_words) for line in lines)

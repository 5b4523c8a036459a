"""`trajframe check`."""

from pathlib import Path
from textwrap import fill
from typing import Annotated, Any

import typer

from trajframe.cli.describe import printable
from trajframe.cli.options import Columns, EnvArgs, Json, Source, TimeLimit, pairs, typed_pairs
from trajframe.cli.output import print_json


def command(
    source: Source,
    policy: Annotated[
        Path | None, typer.Option(metavar="RUN_OR_FILE", help="Check that the logprobs are this policy's.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="Take the spaces and time limit from this environment.")
    ] = None,
    env_args: EnvArgs = None,
    time_limit: TimeLimit = None,
    columns: Columns = None,
    json: Json = False,
) -> None:
    """Find faults in rollouts, ours or anyone's. Exits with 1 if any is an error."""
    from trajframe.analysis.check.linter import check

    arguments, named = typed_pairs("--env-arg", env_args), pairs("--column", columns)
    findings = check(
        source, policy=policy, env=env, env_args=arguments, time_limit=time_limit, columns=named
    ).to_dicts()
    severities = [finding["severity"] for finding in findings]
    if json:
        print_json(findings)
    else:
        counts = {name: severities.count(name) for name in ("error", "warning")}
        verdict = ", ".join(f"{count or 'no'} {name}{'' if count == 1 else 's'}" for name, count in counts.items())
        print(*map(_paragraph, findings), verdict, sep="\n\n")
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

"""Whether stored logprobs are a given policy's. A training run has a policy for each iteration."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from trajframe.analysis.check.findings import PLACE, Finding, found_in
from trajframe.analysis.check.rows import is_known
from trajframe.errors import TrajframeError
from trajframe.rollout.adapters.base import Behavior
from trajframe.rollout.behaviors import PolicySource, is_stored
from trajframe.rollout.scoring import as_scorer, mask_column, score
from trajframe.store.checkpoints import (
    find_checkpoint,
    kept_checkpoints,
    run_of_checkpoint,
)
from trajframe.store.files import AnyPath, real_path


@dataclass(frozen=True)
class Policies:
    """The policy that the user named and, if it lies in a run, the checkpoints that acted in that run's iterations."""

    policy: Behavior
    folder: AnyPath | None
    checkpoints: dict[int, AnyPath]

    @classmethod
    def open(cls, given: PolicySource) -> "Policies":
        if not is_stored(given):
            return cls(as_scorer(given), None, {})
        file = real_path(find_checkpoint(given))
        if (folder := run_of_checkpoint(file)) is None:
            return cls(as_scorer(file), None, {})
        kept = kept_checkpoints(file)
        named = {number: path for number, path in kept.items() if path == file}
        return cls(as_scorer(file), folder, named or kept)

    def belong_to(self, run: str | None, file: AnyPath | None) -> bool:
        """Whether the checkpoints are this run's. Tables and derived runs keep its name; a moved folder its files."""
        if self.folder is None:
            return False
        return run == self.folder.name or (file is not None and real_path(file).parent == self.folder)


@dataclass
class _Tally:
    rows: int = 0
    wrong: int = 0
    drift: float = 0.0
    first_wrong: pl.DataFrame = field(default_factory=pl.DataFrame)


class LogprobAudit:
    """Compares one run's logprobs piece by piece, and judges them iteration by iteration."""

    def __init__(self, policies: Policies, *, is_own_run: bool) -> None:
        self._policies, self._is_own_run = policies, is_own_run
        self._tallies: dict[int | None, _Tally] = {}
        self._skipped: set[int | None] = set()
        self._misfit: str | None = None
        self._inability: str | None = None
        try:
            policies.policy.require_logprobs()
        except TrajframeError as error:
            self._inability = str(error)

    def add(self, rows: pl.DataFrame) -> None:
        needed = ["state", "action", "logprob"]
        if self._misfit or self._inability or not all(is_known(rows, name) for name in needed):
            return
        iteration = pl.col("iteration") if "iteration" in rows.columns else pl.lit(None, pl.Int32).alias("iteration")
        mask = mask_column(self._policies.policy, rows.schema)
        usable = rows.select(*PLACE, iteration, *needed, *([mask] if mask else [])).drop_nulls(needed)
        for (number,), batch in usable.partition_by("iteration", as_dict=True).items():
            policy = self._policies.policy
            if self._is_own_run and number is not None:
                if number not in self._policies.checkpoints:
                    self._skipped.add(number)
                    continue
                policy = as_scorer(self._policies.checkpoints[number])
            try:
                self._compare(policy, batch, mask, self._tallies.setdefault(number, _Tally()))
            except TrajframeError as error:
                self._misfit = str(error).rstrip(".")

    @staticmethod
    def _compare(policy: Behavior, batch: pl.DataFrame, mask: str | None, tally: _Tally) -> None:
        with np.errstate(all="ignore"):
            drift = np.abs(score(policy, batch, mask) - batch["logprob"].to_numpy())
        wrong = np.flatnonzero(drift > policy.logprob_tolerance)
        tally.rows += batch.height
        tally.wrong += len(wrong)
        if len(wrong):
            tally.drift = max(tally.drift, float(drift[wrong].max()))
            if tally.first_wrong.is_empty():
                tally.first_wrong = batch.select(PLACE)[wrong[:1]]

    def findings(self) -> Iterator[Finding]:
        if self._misfit:
            yield Finding("error", "other_policy", f"the policy cannot have made these rows: {self._misfit}")
        elif self._inability:
            cause, _, remedy = self._inability.rstrip(".").partition(". ")
            message = f"logprobs were not compared with the policy: {cause}"
            yield Finding("note", "policy_unchecked", message, remedy=f"{remedy or 'Leave the policy out'}.")
        elif not self._tallies and not self._skipped:
            message = "logprobs were not compared with the policy: state, action or logprob is unknown"
            yield Finding("note", "policy_unchecked", message, remedy="Record all three to have them checked.")
        elif self._is_own_run or len(self._tallies) == 1:
            yield from self._each_against_its_own()
        else:
            yield from self._one_against_many()

    def _each_against_its_own(self) -> Iterator[Finding]:
        for number, tally in self._tallies.items():
            whose = f"iteration {number}'s checkpoint" if self._is_own_run and number is not None else "the policy"
            yield from _mismatch(tally, f"logprob differs from that of {whose}")
        if self._skipped:
            total = len(self._skipped) + len(self._tallies)
            message = (
                f"logprobs were compared in {len(self._tallies)} of {total} iterations: each had its own policy, "
                "and the others' were not given"
            )
            yield Finding("note", "policy_unchecked", message, len(self._skipped))

    def _one_against_many(self) -> Iterator[Finding]:
        matching = sorted((number for number, tally in self._tallies.items() if not tally.wrong), key=lambda n: n or 0)
        if not matching:
            number, closest = min(self._tallies.items(), key=lambda item: item[1].wrong / item[1].rows)
            whose = f"the policy in each of {len(self._tallies)} iterations; in the closest, iteration {number},"
            yield from _mismatch(closest, f"logprob differs from that of {whose}")
        elif others := len(self._tallies) - len(matching):
            message = f"the policy acted in iteration {', '.join(map(str, matching[:10]))}, and not in {others} others"
            yield Finding("note", "policy_unchecked", message, others)


def _mismatch(tally: _Tally, message: str) -> Iterator[Finding]:
    for finding in found_in(tally.first_wrong, "error", "other_policy", f"{message} by up to {tally.drift:.3g}"):
        yield replace(finding, count=tally.wrong)

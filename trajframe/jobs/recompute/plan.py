"""What is computed for one run, what its footers will say, and what an earlier attempt left in its folder."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import polars as pl

from trajframe import __version__
from trajframe.analysis.check.scale import HELD_ROWS, scale_columns, values_off_scale
from trajframe.errors import TrajframeError, note, option, warn
from trajframe.formats.sources import Run
from trajframe.jobs.recompute.settings import AdvantageSettings, critic_digest
from trajframe.store.checkpoints import checkpoint_path, load_checkpoint, save_checkpoint
from trajframe.store.files import AnyPath, claim_run_folder, exists
from trajframe.store.info import RunInfo
from trajframe.store.parts import list_files, open_part
from trajframe.table.flags import holds_numbers
from trajframe.table.strict_json import jsonable

if TYPE_CHECKING:
    from trajframe.nets.critic import Critic
    from trajframe.rollout.behaviors import FunctionCritic

COMMAND = "advantages"
# Where Critic.load looks in a run's folder.

HistoryEntry = dict[str, Any]


@dataclass(frozen=True)
class RunPlan:
    """One run's job. `entry` is its record for the footers' history; `earlier` is that of an earlier attempt."""

    run: Run
    folder: AnyPath
    settings: AdvantageSettings
    fit_seed: int | None
    columns: list[str]
    entry: HistoryEntry
    earlier: HistoryEntry | None

    @property
    def info(self) -> RunInfo:
        info, settings, entry = self.run.info, self.settings, self.entry | {"trajframe": __version__}
        if settings.critic is not None:
            is_fitted = self.fit_seed is not None
            reward = settings.reward if is_fitted else "reward"
            info = replace(
                info, critic="fitted" if is_fitted else "external", gamma=settings.critic.gamma, reward_column=reward
            )
            entry |= {"head_gammas": list(settings.critic.gammas)} if len(settings.critic.gammas) > 1 else {}
        if not self.run.stored or not info.run_id:
            # The same in every attempt, or its files would read as those of different runs.
            identity = json.dumps([info.run, self.entry["source"]])
            info = replace(info, run_id=hashlib.sha256(identity.encode()).hexdigest()[:32])
        return replace(info, history=[*info.history, entry])

    @property
    def outdated(self) -> list[str]:
        """The run's columns that belong to other settings, and are left out."""
        has_earlier_policy = any(entry.get("policy") for entry in _earlier_jobs(self.run.info))
        return self.settings.outdated(self.columns, has_earlier_policy=has_earlier_policy)

    def make_folder(self) -> None:
        if not exists(self.folder):
            claim_run_folder(self.folder.parent, self.folder.name)


def plan_run(
    run: Run, folder: AnyPath, settings: AdvantageSettings, *, fit_seed: int | None, origin: Mapping[str, object]
) -> RunPlan:
    """Check all that can be checked before anything is written. `origin` identifies the run's files as they now are."""
    schema = _require_inputs(run, settings, fits=fit_seed is not None)
    if fit_seed is None and settings.method.needs_values:
        settings = _with_heads(settings, run)
        _warn_of_unsuited_critic(settings, run)
    critic = "fit" if fit_seed is not None else settings.critic and critic_digest(settings.critic, run.steps)
    models = {"critic": critic, "seed": fit_seed, "policy": settings.policy and settings.policy.digest()}
    entry = jsonable({"command": COMMAND, **settings.record, **models, "source": dict(origin)})
    if (earlier := _earlier_attempt(folder)) is not None:
        _require_same_job(folder, earlier, entry)
        entry["source"] = earlier["source"]
    plan = RunPlan(run, folder, settings, fit_seed, schema.names(), entry, earlier)
    if plan.outdated and not _earlier_jobs(run.info):
        note(f"left {', '.join(plan.outdated)} out of the copy of {run.info.run}, as other settings made them.")
    return plan


def with_fitted_critic(plan: RunPlan, seed: int) -> RunPlan:
    """Fit a critic and save it in the output, or load the one that an earlier attempt saved."""
    from trajframe.nets.critic import Critic
    from trajframe.offline.critic_fit import fit_critic
    from trajframe.table.space_json import space_from_json

    path, settings, info = checkpoint_path(plan.folder), plan.settings, plan.run.info
    if not exists(path):
        space = info.observation_space and space_from_json(info.observation_space)
        gammas = sorted(set(settings.gammas))
        critic = fit_critic(
            plan.run.steps, gamma=gammas, reward=settings.reward, seed=seed, observation_space=space or None
        )
        plan.make_folder()
        save_checkpoint(path, {Critic.SECTION: critic.to_section(), COMMAND: plan.entry})
    return replace(plan, settings=_with_heads(replace(settings, critic=Critic.load(path)), plan.run))


def _earlier_jobs(info: RunInfo) -> list[HistoryEntry]:
    return [entry for entry in info.history if entry.get("command") == COMMAND]


def _earlier_attempt(folder: AnyPath) -> HistoryEntry | None:
    """The record of whatever is in `folder`: None if nothing is, and empty if it has no record."""
    files = list_files(folder) if exists(folder) else []
    if parts := [path for path in files if path.suffix == ".parquet"]:
        footer = open_part(parts[0]).footer
        return footer.info.history[-1] if footer and footer.info.history else {}
    if exists(checkpoint_path(folder)):
        return load_checkpoint(checkpoint_path(folder), lambda sections: dict(sections.get(COMMAND, {})))
    return {} if files else None


def _require_same_job(folder: AnyPath, earlier: HistoryEntry, entry: HistoryEntry) -> None:
    remedy = f"Choose another {option('out')}"
    if earlier.get("command") != COMMAND:
        raise TrajframeError(f"{folder} already exists, and this command did not make it. {remedy}.")
    if changed := [name for name in entry if name != "source" and earlier.get(name) != entry[name]]:
        before, now = (", ".join(f"{name} {record.get(name)}" for name in changed) for record in (earlier, entry))
        raise TrajframeError(f"{folder} was computed with {before}, not {now}. {remedy}, or delete it.")
    # The first release recorded no checksum, and its jobs can still be finished.
    source = earlier.get("source")
    if not isinstance(source, dict) or not source.items() <= entry["source"].items():
        raise TrajframeError(
            f"{folder} was computed from another run of that name, or the run has changed since. "
            f"{remedy}, or delete it."
        )


def _require_inputs(run: Run, settings: AdvantageSettings, *, fits: bool) -> pl.Schema:
    """Returns the run's schema."""
    revalues = fits or settings.critic is not None
    needs = {settings.reward: f"Name a column of numbers with {option('reward')}"}
    if not revalues and settings.method.needs_values:
        needs["value"] = f"Add {option('critic', 'fit')}, or use {option('estimator', 'returns')}, which needs none"
    if settings.method.is_off_policy:
        needs["logprob"] = f"{settings.estimator} needs the log-probabilities of the policy that acted"
        needs |= {} if settings.policy else {"target_logprob": f"Give the policy to evaluate with {option('policy')}"}
    numbers = list(needs)
    if revalues or settings.policy:
        needs["state"] = "A critic or a policy needs states"
    if run.stored is None:
        first = next((pl.DataFrame(batch[:1]) for batch in run.batches() if batch.num_rows), pl.DataFrame())
        schema = first.schema
    else:
        first = run.steps.select(pl.selectors.by_name("episode", *needs, require_all=False)).head(1).collect()
        schema = run.steps.collect_schema()
    for name, remedy in needs.items():
        if len(first) and (name not in first or first[name].has_nulls()):
            raise TrajframeError(f"run {run.info.run!r} has no {name}. {remedy}.")
        if name in numbers and name in schema and not holds_numbers(schema[name]):
            raise TrajframeError(f"in run {run.info.run!r}, {name} does not hold one number for each step. {remedy}.")
    return schema


def _head_gammas(critic: "Critic | FunctionCritic | None", run: Run) -> list[float]:
    if critic is not None:
        return list(critic.gammas)
    if run.stored is None or not all("value_heads" in part.schema.names for part in run.stored.parts):
        return []
    info = run.info
    records = [entry.get("head_gammas") for entry in reversed(info.history)] + [info.settings.get("gammas")]
    return next((gammas for gammas in records if isinstance(gammas, list)), [])


def _with_heads(settings: AdvantageSettings, run: Run) -> AdvantageSettings:
    """Have each γ use its own value head, if the critic has one for every γ."""
    known = _head_gammas(settings.critic, run)
    is_plain = settings.critic is None and settings.gammas == (run.info.gamma,)
    if len(known) < 2 or is_plain or not set(settings.gammas) <= set(known):
        return settings
    return replace(settings, heads=tuple(known.index(gamma) for gamma in settings.gammas))


def _off_scale(run: Run, reward: str) -> str | None:
    """How another loop's values miss the returns of `reward`, if they do."""
    if run.stored is None or run.info.critic != "external":
        return None
    latest = run.steps.select(scale_columns(run.steps.collect_schema(), reward)).tail(HELD_ROWS).collect()
    return next((found.message for found in values_off_scale(latest, run.info.gamma, reward)), None)


def _warn_of_unsuited_critic(settings: AdvantageSettings, run: Run) -> None:
    info = run.info
    if settings.critic is None and (miss := _off_scale(run, settings.reward)):
        return warn(
            f"in {info.run}, {miss}, so these advantages are wrong. Name the rewards that the critic learnt from with "
            f"{option('reward')}, or use {option('critic', 'fit')}."
        )
    # A recording that was given no reward_column says "reward", which its values may contradict.
    is_mislabelled = info.reward_column == "reward" != settings.reward and _off_scale(run, "reward")
    gamma = info.gamma if settings.critic is None else settings.critic.gamma
    whose = f"the stored critic of {info.run}" if settings.critic is None else "the given critic"
    if settings.critic is None and info.critic == "untrained":
        fault = "is untrained"
    elif settings.critic is None and info.reward_column != settings.reward and not is_mislabelled:
        fault = f"belongs to the column {info.reward_column!r}, not {settings.reward!r}"
    elif (
        gamma is not None and settings.heads is None and (others := [each for each in settings.gammas if each != gamma])
    ):
        fault = f"belongs to γ {gamma:g}, not {', '.join(f'{each:g}' for each in others)}"
    else:
        return
    warn(f"{whose} {fault}, so these advantages are biased. Use {option('critic', 'fit')}.")

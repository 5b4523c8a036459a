"""From the user's options and a run's provenance to what is computed for it, and what its footers will say."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from trajframe import __version__
from trajframe.errors import TrajframeError, warn
from trajframe.formats.sources import Run
from trajframe.jobs.recompute.output import COMMAND, FITTED_CRITIC, Entry, earlier_attempt, open_folder
from trajframe.jobs.recompute.recipe import Recipe, critic_digest
from trajframe.store.info import RunInfo
from trajframe.table.strict_json import jsonable

if TYPE_CHECKING:
    from trajframe.nets.critic import Critic

DEFAULT_GAMMA, DEFAULT_LAM = 0.99, 0.95


@dataclass(frozen=True)
class Plan:
    """One run's job. `entry` is its record for the footers' history; `earlier` is that of an unfinished attempt."""

    run: Run
    folder: Path
    recipe: Recipe
    fit_seed: int | None
    entry: Entry
    earlier: Entry | None

    @property
    def info(self) -> RunInfo:
        info, recipe, entry = self.run.info, self.recipe, self.entry | {"trajframe": __version__}
        if recipe.critic is not None:
            is_fitted = self.fit_seed is not None
            reward = recipe.reward if is_fitted else "reward"
            info = replace(
                info, critic="fitted" if is_fitted else "external", gamma=recipe.critic.gamma, reward_column=reward
            )
            entry |= {"head_gammas": list(recipe.critic.gammas)} if len(recipe.critic.gammas) > 1 else {}
        if not self.run.stored or not info.run_id:
            # The same in every attempt, or its files would read as those of different runs.
            identity = json.dumps([info.run, self.entry["source"]])
            info = replace(info, run_id=hashlib.sha256(identity.encode()).hexdigest()[:32])
        return replace(info, history=[*info.history, entry])


def plan_run(run: Run, folder: Path, recipe: Recipe, *, fit_seed: int | None, foreign: dict[str, Any]) -> Plan:
    """Check all that can be checked before anything is written. `foreign` identifies another tool's files."""
    _require_inputs(run, recipe, fits=fit_seed is not None)
    if fit_seed is None and recipe.estimator != "returns":
        recipe = _with_heads(recipe, run)
        _warn_of_unsuited_critic(recipe, run.info)
    critic = "fit" if fit_seed is not None else recipe.critic and critic_digest(recipe.critic)
    source = foreign
    if run.stored is not None:
        source = {"run_id": run.info.run_id, "bytes": sum(part.path.stat().st_size for part in run.stored.parts)}
    models = {"critic": critic, "seed": fit_seed, "policy": recipe.policy and recipe.policy.digest()}
    entry = jsonable({"command": COMMAND, **recipe.settings, **models, "source": source})
    return Plan(run, folder, recipe, fit_seed, entry, earlier_attempt(folder, entry))


def with_fitted_critic(plan: Plan, seed: int) -> Plan:
    """Fit a critic and save it in the output, or load the one that an earlier attempt saved."""
    from trajframe.nets.checkpoint import save_checkpoint
    from trajframe.nets.critic import Critic
    from trajframe.offline.critic_fit import fit_critic
    from trajframe.table.space_json import space_from_json

    path, recipe, info = plan.folder / FITTED_CRITIC, plan.recipe, plan.run.info
    if not path.exists():
        space = info.observation_space and space_from_json(info.observation_space)
        gammas = sorted(set(recipe.gammas))
        critic = fit_critic(
            plan.run.steps, gamma=gammas, reward=recipe.reward, seed=seed, observation_space=space or None
        )
        open_folder(plan.folder)
        save_checkpoint(path, {Critic.SECTION: critic.to_section(), COMMAND: plan.entry})
    return replace(plan, recipe=_with_heads(replace(recipe, critic=Critic.load(path)), plan.run))


def _require_inputs(run: Run, recipe: Recipe, *, fits: bool) -> None:
    revalues = fits or recipe.critic is not None
    needs = {recipe.reward: "Name a column that it has with --reward"}
    if revalues or recipe.policy:
        needs["state"] = "A critic or a policy needs states"
    if not revalues and recipe.estimator != "returns":
        needs["value"] = "Add --critic fit, or use --estimator returns, which needs none"
    if recipe.estimator == "vtrace":
        needs["logprob"] = "V-trace needs the log-probabilities of the policy that acted"
        needs |= {} if recipe.policy else {"target_logprob": "Give the policy to evaluate with --policy"}
    if run.stored is None:
        first = next((pl.DataFrame(batch[:1]) for batch in run.batches() if batch.num_rows), pl.DataFrame())
    else:
        first = _first_row(run, list(needs))
    for name, remedy in needs.items():
        if len(first) and (name not in first or first[name].has_nulls()):
            raise TrajframeError(f"run {run.info.run!r} has no {name}. {remedy}.")


def _first_row(run: Run, names: list[str]) -> pl.DataFrame:
    try:
        return run.steps.select(pl.selectors.by_name("episode", *names, require_all=False)).head(1).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return pl.DataFrame()  # reading the file in earnest names the damage


def _head_gammas(critic: "Critic | None", run: Run) -> list[float]:
    if critic is not None:
        return list(critic.gammas)
    if run.stored is None or not all("value_heads" in part.schema.names for part in run.stored.parts):
        return []
    info = run.info
    records = [entry.get("head_gammas") for entry in reversed(info.history)] + [info.settings.get("gammas")]
    return next((gammas for gammas in records if isinstance(gammas, list)), [])


def _with_heads(recipe: Recipe, run: Run) -> Recipe:
    """Have each γ use its own value head, if the critic has one for every γ."""
    known = _head_gammas(recipe.critic, run)
    is_plain = recipe.critic is None and recipe.gammas == (run.info.gamma,)
    if len(known) < 2 or is_plain or not set(recipe.gammas) <= set(known):
        return recipe
    return replace(recipe, heads=tuple(known.index(gamma) for gamma in recipe.gammas))


def _warn_of_unsuited_critic(recipe: Recipe, info: RunInfo) -> None:
    gamma = info.gamma if recipe.critic is None else recipe.critic.gamma
    whose = f"the stored critic of {info.run}" if recipe.critic is None else "the given critic"
    if recipe.critic is None and info.critic == "untrained":
        fault = "is untrained"
    elif recipe.critic is None and info.reward_column != recipe.reward:
        fault = f"belongs to the column {info.reward_column!r}, not {recipe.reward!r}"
    elif gamma is not None and recipe.heads is None and (others := [each for each in recipe.gammas if each != gamma]):
        fault = f"belongs to γ {gamma:g}, not {', '.join(f'{each:g}' for each in others)}"
    else:
        return
    warn(f"{whose} {fault}, so these advantages are biased. Use --critic fit.")

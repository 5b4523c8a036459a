"""The dataframe toolkit for reinforcement-learning experience.

Public names are imported on first use, so that `import trajframe` loads none of the heavy libraries.
"""

# polars needs this module, and Python refuses to load it once the main thread has ended. First use may come later.
import concurrent.futures.thread as _thread_pools  # noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

_MODULES = ("arrays", "plot")
_HOMES = {
    "check": "analysis.check.linter",
    "column_stats": "analysis.column_stats",
    "compare": "analysis.comparison",
    "learning_curves": "analysis.curves",
    "Sampler": "analysis.feeding.sampler",
    "map_state": "analysis.editing",
    "trim": "analysis.editing",
    "to_numpy": "analysis.reshape",
    "unnest_state": "analysis.reshape",
    "by_episode": "analysis.sampling",
    "minibatches": "analysis.sampling",
    "sample_episodes": "analysis.sampling",
    "windows": "analysis.sampling",
    "explained_variance": "analysis.statistics",
    "iqm": "analysis.statistics",
    "describe": "analysis.summary",
    "TrajframeError": "errors",
    "TrajframeNote": "errors",
    "TrajframeWarning": "errors",
    "discount_grid": "estimators.discounts",
    "gae": "estimators.expressions",
    "geometric_cumsum": "estimators.expressions",
    "lambda_returns": "estimators.expressions",
    "nstep_returns": "estimators.expressions",
    "returns": "estimators.expressions",
    "td_error": "estimators.expressions",
    "vtrace": "estimators.expressions",
    "group_advantage": "estimators.groups",
    "next_state": "estimators.next_states",
    "as_steps": "formats.memory",
    "read": "formats.sources",
    "runs": "formats.sources",
    "scan": "formats.sources",
    "convert": "jobs.convert",
    "recompute": "jobs.recompute.job",
    "run_suite": "jobs.suite.running",
    "imitate": "learn.imitation",
    "trpo_step": "learn.table_step",
    "train": "learn.training",
    "Critic": "nets.critic",
    "Policy": "nets.policy",
    "fit_critic": "offline.critic_fit",
    "estimate": "offline.estimation",
    "with_logprobs": "offline.relabel",
    "with_values": "offline.relabel",
    "Recorder": "record.recorder",
    "SB3Recorder": "record.sb3",
    "Writer": "record.writer",
    "Agent": "rollout.adapters.agent",
    "collect": "rollout.collection",
    "evaluate": "rollout.evaluation",
    "replay": "rollout.replay",
    "metrics": "store.catalog",
    "RunInfo": "store.info",
    "write": "store.write",
    "episodes": "table.episodes",
}

if TYPE_CHECKING:
    from trajframe import arrays as arrays
    from trajframe import plot as plot
    from trajframe.analysis.check.linter import check as check
    from trajframe.analysis.column_stats import column_stats as column_stats
    from trajframe.analysis.comparison import compare as compare
    from trajframe.analysis.curves import learning_curves as learning_curves
    from trajframe.analysis.editing import map_state as map_state
    from trajframe.analysis.editing import trim as trim
    from trajframe.analysis.feeding.sampler import Sampler as Sampler
    from trajframe.analysis.reshape import to_numpy as to_numpy
    from trajframe.analysis.reshape import unnest_state as unnest_state
    from trajframe.analysis.sampling import by_episode as by_episode
    from trajframe.analysis.sampling import minibatches as minibatches
    from trajframe.analysis.sampling import sample_episodes as sample_episodes
    from trajframe.analysis.sampling import windows as windows
    from trajframe.analysis.statistics import explained_variance as explained_variance
    from trajframe.analysis.statistics import iqm as iqm
    from trajframe.analysis.summary import describe as describe
    from trajframe.errors import TrajframeError as TrajframeError
    from trajframe.errors import TrajframeNote as TrajframeNote
    from trajframe.errors import TrajframeWarning as TrajframeWarning
    from trajframe.estimators.discounts import discount_grid as discount_grid
    from trajframe.estimators.expressions import gae as gae
    from trajframe.estimators.expressions import geometric_cumsum as geometric_cumsum
    from trajframe.estimators.expressions import lambda_returns as lambda_returns
    from trajframe.estimators.expressions import nstep_returns as nstep_returns
    from trajframe.estimators.expressions import returns as returns
    from trajframe.estimators.expressions import td_error as td_error
    from trajframe.estimators.expressions import vtrace as vtrace
    from trajframe.estimators.groups import group_advantage as group_advantage
    from trajframe.estimators.next_states import next_state as next_state
    from trajframe.formats.memory import as_steps as as_steps
    from trajframe.formats.sources import read as read
    from trajframe.formats.sources import runs as runs
    from trajframe.formats.sources import scan as scan
    from trajframe.jobs.convert import convert as convert
    from trajframe.jobs.recompute.job import recompute as recompute
    from trajframe.jobs.suite.running import run_suite as run_suite
    from trajframe.learn.imitation import imitate as imitate
    from trajframe.learn.table_step import trpo_step as trpo_step
    from trajframe.learn.training import train as train
    from trajframe.nets.critic import Critic as Critic
    from trajframe.nets.policy import Policy as Policy
    from trajframe.offline.critic_fit import fit_critic as fit_critic
    from trajframe.offline.estimation import estimate as estimate
    from trajframe.offline.relabel import with_logprobs as with_logprobs
    from trajframe.offline.relabel import with_values as with_values
    from trajframe.record.recorder import Recorder as Recorder
    from trajframe.record.sb3 import SB3Recorder as SB3Recorder
    from trajframe.record.writer import Writer as Writer
    from trajframe.rollout.adapters.agent import Agent as Agent
    from trajframe.rollout.collection import collect as collect
    from trajframe.rollout.evaluation import evaluate as evaluate
    from trajframe.rollout.replay import replay as replay
    from trajframe.store.catalog import metrics as metrics
    from trajframe.store.info import RunInfo as RunInfo
    from trajframe.store.write import write as write
    from trajframe.table.episodes import episodes as episodes
else:
    __all__ = [*_MODULES, *_HOMES]

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"trajframe.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'trajframe' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"trajframe.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted([*__all__, "__version__"])

"""A Stable-Baselines3 callback that stores every step. SB3 is imported only when one is made."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

from trajframe.errors import TrajframeError, import_extra, warn
from trajframe.nets.masks import MASK_COLUMN
from trajframe.record.open_run import closing_at_exit
from trajframe.record.recording import Recording, chosen_columns, identity, warn_of_altering_wrappers
from trajframe.record.sb3_tap import Tap, has_separate_lanes, innermost, lanes_attribute
from trajframe.record.steps import RecordedStep
from trajframe.rollout.columns import ChosenColumns
from trajframe.store.entry_names import EntryNames
from trajframe.store.files import AnyPath, StrPath
from trajframe.store.info import RunInfo
from trajframe.store.parts import located
from trajframe.store.remote import StorageOptions
from trajframe.store.sink import status_after
from trajframe.table.copies import copier, host

_SETTINGS = ("n_steps", "batch_size", "n_epochs", "learning_rate", "ent_coef", "vf_coef", "target_kl")
# The id of each model's latest run, whichever callback recorded it.
_latest_run: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def SB3Recorder(
    out: StrPath,
    *,
    info: Iterable[str] = (),
    state_info: Iterable[str] = (),
    lane_column: bool = False,
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
    state_names: EntryNames = None,
    action_names: EntryNames = None,
    storage_options: StorageOptions = None,
) -> Any:
    """A callback for `model.learn` that stores its steps as a new run in the folder `out`, found at `callback.path`.

    States and rewards are taken from under VecNormalize, and before SB3 adds γ·V to the reward of a time-out. With an
    on-policy algorithm the rows also have the unclipped action, its logprob and mask, the values and the iteration.
    Each call of `learn` makes a run, and `tj.compare` counts a model's runs in one `group` as one seed. The other
    arguments, and `callback.log`, are as in `tj.Recorder`. An algorithm that does not show its callback every step,
    such as sb3-contrib's ARS, is refused.

    >>> from stable_baselines3 import A2C
    >>> model = A2C("MlpPolicy", "CartPole-v1").learn(50, callback=tj.SB3Recorder("runs"))
    >>> tj.runs("runs").select("algo", "steps").rows()
    [('a2c', 50)]
    """
    out = located(out, storage_options)
    callbacks = import_extra("stable_baselines3.common.callbacks", extra="sb3", purpose="tj.SB3Recorder")
    callback = type("SB3Recorder", (_Callback, callbacks.BaseCallback), {})()
    names: dict[str, Any] = {"state_names": state_names, "action_names": action_names}
    labels = RunInfo(run=name, group=group, tags=dict(tags or {}), **names)
    callback.configure(out, labels, chosen_columns(info, state_info, lane_column))
    return callback


class _Callback:
    """The methods that SB3's BaseCallback calls, and the attributes that it sets."""

    model: Any
    locals: dict[str, Any]
    path: AnyPath | None = None
    _recording: Recording | None = None

    def configure(self, out: StrPath, labels: RunInfo, columns: ChosenColumns) -> None:
        self._out, self._labels, self._columns, self._runs = out, labels, columns, 0

    def log(self, **metrics: Any) -> None:
        if self._recording is None:
            raise TrajframeError("there is no run to log to. Call log() during model.learn, from another callback.")
        self._recording.log(metrics)

    def _on_training_start(self) -> None:
        self._finish("failed")  # a `learn` that raised never said that it had ended
        model = self.model
        if not hasattr(model, "rollout_buffer") and not hasattr(model, "replay_buffer"):
            raise _cannot_record(model)
        env, state = _source(model)
        self._runs += 1
        self._is_on_policy, self._is_recurrent = hasattr(model, "rollout_buffer"), hasattr(model, "_last_lstm_states")
        self._iteration, self._rows_in_rollout, self._has_warned = 0, 0, False
        self._seen_timesteps = model.num_timesteps
        is_fresh = np.broadcast_to(np.array(self._begins_episodes(env), bool), env.num_envs)
        info = self._provenance(env)
        recording = Recording(
            self._out,
            info,
            (env.observation_space, model.action_space),
            self._columns,
            lanes=env.num_envs,
            first_global_step=model.num_timesteps,
            midway_lanes=np.flatnonzero(~is_fresh).tolist(),
        )
        recording.begin(state)
        self._tap = Tap(env, state, is_fresh, lambda: model.num_timesteps, recording.state_infos, self._fail)
        # Only a `learn` that raised is still open when Python exits.
        self._at_exit = closing_at_exit(lambda status: self._finish(status.replace("finished", "failed")), priority=11)
        self._recording, self.path = recording, recording.path
        _latest_run[model] = info.run_id

    def _begins_episodes(self, env: Any) -> Any:
        """A model that goes on learning keeps its episodes, but one that was loaded resets the environment."""
        model = self.model
        if self._is_on_policy:
            return model._last_episode_starts
        if model.num_timesteps == 0 or model.replay_buffer.size() == 0:
            return True
        # The time limit counts each episode's steps, and SB3's Monitor lists its rewards.
        so_far = lanes_attribute(env, "_elapsed_steps") or lanes_attribute(env, "rewards")
        return so_far is not None and [not steps for steps in so_far]

    def _provenance(self, env: Any) -> RunInfo:
        model, inner, name = self.model, innermost(env), self._labels.run
        if has_separate_lanes(env):
            description = env.env_method("__str__", indices=0)[0]
        else:
            description = f"{getattr(inner, 'env', '')}<{type(inner.unwrapped).__name__} instance>"
        warn_of_altering_wrappers(description, "For true values, put tj.Recorder inside that wrapper instead.")
        # A spec may not survive the way from another process.
        spec = getattr(
            inner.envs[0] if has_separate_lanes(env) and "envs" in vars(inner) else inner.unwrapped, "spec", None
        )
        limits = lanes_attribute(env, "_max_episode_steps")
        settings = {name: x for name in _SETTINGS if isinstance(x := getattr(model, name, None), int | float)}
        return RunInfo(
            run=name if name is None or self._runs == 1 else f"{name}-{self._runs}",
            **identity(spec, description),
            max_episode_steps=max(limits) if limits else None,
            seed=model.seed,
            group=self._labels.group,
            tags=self._labels.tags,
            state_names=self._labels.state_names,
            action_names=self._labels.action_names,
            algo=type(model).__name__.lower(),
            gamma=model.gamma,
            lam=getattr(model, "gae_lambda", None),
            critic="external",
            settings={**settings, "continues": _latest_run[model]} if model in _latest_run else settings,
        )

    def _require_every_step(self, *, has_stepped: bool) -> None:
        """Fail the run, with the steps so far stored, unless the model has shown the callback each of its steps."""
        self._seen_timesteps += self.model.n_envs * has_stepped
        is_shown = not has_stepped or {"actions", "dones", "infos"} <= self.locals.keys()
        if self._seen_timesteps != self.model.num_timesteps or not is_shown:
            self._finish("failed")
            raise _cannot_record(self.model)

    def _on_step(self) -> bool:
        try:
            self._record_step()
        except BaseException as error:
            self._fail(error)
            raise
        return True

    def _record_step(self) -> None:
        self._require_every_step(has_stepped=True)
        recording, tapped, now = self._recording, self._tap.models_step(), self.locals
        assert recording is not None
        if tapped.midway_lanes is not None:
            self._skip(recording, tapped.midway_lanes)
        done = np.array(now["dones"], bool)
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in now["infos"]]
        if self._is_on_policy:
            self._annotate(recording, truncated)
        action = np.array(now["clipped_actions" if self._is_squashed else "actions"])
        step = RecordedStep(tapped.state, action, tapped.reward, done & ~truncated, truncated, tapped.next_state)
        step.infos = [recording.infos.pick(info) for info in now["infos"]] if recording.infos.keys else ()
        step.state_infos, recording.next_resets = tapped.state_infos, tapped.resets
        recording.add(step, len(done))
        self._done, self._rows_in_rollout = done, self._rows_in_rollout + len(done)
        recording.check()

    def _skip(self, recording: Recording, midway_lanes: list[int]) -> None:
        if self._is_on_policy and self._rows_in_rollout:  # the model still holds, and has valued, the state before
            self._annotate_end(recording, self.locals["values"])
        recording.skip(midway_lanes)
        if not self._has_warned:
            self._has_warned = True
            warn(
                "something other than the model reset or stepped its environment, as an EvalCallback on it does. Each "
                "time, the open episodes are stored as unfinished, and the next action was chosen for the state "
                "before. Give the evaluation an environment of its own."
            )

    @property
    def _is_squashed(self) -> bool:
        """Whether the policy's actions lie in [−1, 1], and are stretched to the space's bounds for the environment."""
        is_stretched = self._is_on_policy and not self._is_recurrent and isinstance(self.model.action_space, Box)
        return bool(is_stretched and self.model.policy.squash_output)

    def _annotate(self, recording: Recording, truncated: NDArray[np.bool_]) -> None:
        from trajframe.rollout.adapters.sb3 import log_stretch

        now = self.locals
        self._final_value = np.full(len(truncated), np.nan, np.float32)
        for lane in np.flatnonzero(truncated).tolist():
            final = self._values(now["infos"][lane]["terminal_observation"], slice(lane, lane + 1))
            self._final_value[lane] = self._unscaled(final)[0]
        stretch = log_stretch(self.model.policy) if self._is_squashed else 0
        masks = now.get("action_masks")
        recording.annotate(
            {
                "logprob": host(now["log_probs"]) - stretch,
                "value": self._unscaled(now["values"]),
                "final_value": self._final_value,
                "iteration": self._iteration,
                MASK_COLUMN: None if masks is None else np.array(masks, bool).reshape(len(truncated), -1),
            }
        )

    def _values(self, observations: Any, lanes: slice) -> Any:
        """The critic's values for what the latest step led to. A recurrent one goes on from its memory of `lanes`."""
        import torch

        policy = self.model.policy
        inputs = [policy.obs_to_tensor(observations)[0]]
        if self._is_recurrent:
            memory = tuple(part[:, lanes].contiguous() for part in self.locals["lstm_states"].vf)
            inputs += [memory, torch.zeros(memory[0].shape[1], device=policy.device)]
        with torch.no_grad():
            return policy.predict_values(*inputs)

    def _unscaled(self, values: Any) -> NDArray[np.float32]:
        """In the units of the true rewards, which VecNormalize divides by the returns' standard deviation."""
        from trajframe.rollout.adapters.sb3 import reward_scale

        return np.array(host(values).reshape(-1) * reward_scale(self.model.get_vec_normalize_env()), np.float32)

    def _annotate_end(self, recording: Recording, values: Any) -> None:
        recording.annotate_last({"final_value": np.where(self._done, self._final_value, self._unscaled(values))})

    def _on_rollout_end(self) -> None:
        self._require_every_step(has_stepped=False)
        if self._is_on_policy and self._recording is not None:
            # Not locals["values"], which sb3-contrib leaves at the last row's.
            self._annotate_end(self._recording, self._values(self.locals["new_obs"], slice(None)))
            self._iteration, self._rows_in_rollout = self._iteration + 1, 0

    def _on_training_end(self) -> None:
        self._require_every_step(has_stepped=False)
        self._finish("finished")

    def _fail(self, error: BaseException) -> None:
        """SB3 does not tell its callbacks that `learn` has raised, so the run is closed where the error is seen."""
        self._finish(status_after(error))

    def _finish(self, status: str) -> None:
        if self._recording is not None:
            recording, self._recording = self._recording, None
            self._tap.remove()
            self._at_exit.cancel()
            recording.close(status)


def _cannot_record(model: Any) -> TrajframeError:
    return TrajframeError(
        f"SB3Recorder cannot record this {type(model).__name__}, which does not show the callback every step. Leave "
        "the callback out, and wrap each environment where it is made: tj.Recorder(gym.make(...), out)."
    )


def _source(model: Any) -> tuple[Any, Any]:
    """The VecEnv to record and its latest observations: under VecNormalize, or under SB3's own turning of images."""
    env = model.get_env()
    if (normalizer := model.get_vec_normalize_env()) is not None:
        return normalizer.venv, normalizer.get_original_obs()
    state = copier(env.observation_space, env.num_envs, "an observation")(model._last_obs)
    if type(env).__name__ != "VecTransposeImage" or env.skip:
        return env, state
    if not isinstance(state, dict):
        return env.venv, np.moveaxis(state, 1, -1)
    return env.venv, state | {key: np.moveaxis(state[key], 1, -1) for key in env.image_space_keys}

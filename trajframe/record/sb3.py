"""A Stable-Baselines3 callback that stores every step. SB3 is imported only when one is made."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajframe.envs.resets import LaneResets
from trajframe.errors import TrajframeError, import_extra
from trajframe.record.recording import Recording, environment_id, warn_of_altering_wrappers
from trajframe.record.steps import RecordedStep, host, snapshot, with_finals
from trajframe.store.files import StrPath
from trajframe.store.info import RunInfo

_SETTINGS = ("n_steps", "batch_size", "n_epochs", "learning_rate", "ent_coef", "vf_coef", "target_kl")


def SB3Recorder(
    out: StrPath,
    *,
    info: Iterable[str] = (),
    name: str | None = None,
    group: str | None = None,
    tags: Mapping[str, Any] | None = None,
) -> Any:
    """A callback for `model.learn` that stores its steps as a new run in the folder `out`, found at `callback.path`.

    States and rewards are taken from under VecNormalize, and before SB3 adds γ·V to the reward of a time-out. With PPO,
    A2C or TRPO the rows also have the unclipped action, its logprob, the values and the iteration. `info` names keys of
    the steps' info to keep as columns. Each call of `learn` makes a run.
    """
    callbacks = import_extra("stable_baselines3.common.callbacks", extra="sb3", purpose="tj.SB3Recorder")
    callback = type("SB3Recorder", (_Callback, callbacks.BaseCallback), {})()
    callback.configure(
        out, info if isinstance(info, str) else tuple(info), name, RunInfo(group=group, tags=dict(tags or {}))
    )
    return callback


class _Tap:
    """Copies what a VecEnv returns, before the wrappers around it change that."""

    def __init__(self, env: Any) -> None:
        self._env, self._step_wait = env, env.step_wait
        env.step_wait = self
        self._lane_resets = LaneResets(env)

    def __call__(self) -> Any:
        self.resets = self._lane_resets.take()
        result = observations, rewards, dones, infos = self._step_wait()
        space = self._env.observation_space
        self.state, self.reward = snapshot(space, observations), np.array(rewards, np.float64)
        finals = {lane: infos[lane].get("terminal_observation") for lane in np.flatnonzero(dones).tolist()}
        if any(final is None for final in finals.values()):
            raise TrajframeError('the VecEnv ended an episode, but its info has no "terminal_observation" to record.')
        self.next_state = with_finals(space, self.state, finals)
        return result

    def remove(self) -> None:
        del self._env.step_wait
        self._lane_resets.close()


class _Callback:
    """The methods that SB3's BaseCallback calls, and the attributes that it sets."""

    model: Any
    locals: dict[str, Any]
    path: Path | None = None
    _recording: Recording | None = None

    def configure(self, out: StrPath, info_keys: Iterable[str], name: str | None, labels: RunInfo) -> None:
        self._out, self._info_keys, self._name, self._labels, self._runs = out, info_keys, name, labels, 0

    def _on_training_start(self) -> None:
        self._finish("failed")  # a `learn` that raised never said that it had ended
        model = self.model
        env, self._state = _source(model)
        self._runs += 1
        name = self._name if self._name is None or self._runs == 1 else f"{self._name}-{self._runs}"
        self._is_on_policy = hasattr(model, "rollout_buffer")
        began = model._last_episode_starts if self._is_on_policy else model.num_timesteps == 0
        self._recording = Recording(
            self._out,
            self._provenance(env),
            (env.observation_space, model.action_space),
            name=name,
            lanes=env.num_envs,
            info_keys=self._info_keys,
            first_global_step=model.num_timesteps,
            midway_lanes=np.flatnonzero(~np.broadcast_to(np.array(began, bool), env.num_envs)).tolist(),
        )
        self._recording.begin(self._state)
        self._tap, self.path = _Tap(env), self._recording.path

    def _provenance(self, env: Any) -> RunInfo:
        model = self.model
        description = env.env_method("__str__", indices=0)[0]
        warn_of_altering_wrappers(description, "For true values, put tj.Recorder inside that wrapper instead.")
        has_limit = env.has_attr("_max_episode_steps")
        settings = {name: value for name in _SETTINGS if isinstance(value := getattr(model, name, None), int | float)}
        return RunInfo(
            env=environment_id(description),
            max_episode_steps=max(env.get_attr("_max_episode_steps")) if has_limit else None,
            seed=model.seed,
            group=self._labels.group,
            tags=self._labels.tags,
            algo=type(model).__name__.lower(),
            gamma=model.gamma,
            lam=getattr(model, "gae_lambda", None),
            critic="external",
            settings=settings | {"lanes": env.num_envs},
        )

    def _on_step(self) -> bool:
        recording, tap, now = self._recording, self._tap, self.locals
        assert recording is not None
        done = np.array(now["dones"], bool)
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in now["infos"]]
        if self._is_on_policy:
            self._annotate(recording, truncated)
        step = RecordedStep(
            state=self._state,
            action=np.array(now["actions"]),
            reward=tap.reward,
            terminated=done & ~truncated,
            truncated=truncated,
            next_state=tap.next_state,
            infos=[recording.infos.pick(info) for info in now["infos"]] if recording.infos.keys else (),
        )
        recording.next_resets = tap.resets
        recording.add(step)
        self._state, self._done = tap.state, done
        return True

    def _annotate(self, recording: Recording, truncated: NDArray[np.bool_]) -> None:
        now, policy = self.locals, self.model.policy
        self._final_value = np.full(len(truncated), np.nan, np.float32)
        # A recurrent critic needs its memory too, so its time-outs get no final value.
        for lane in [] if "lstm_states" in now else np.flatnonzero(truncated).tolist():
            final = policy.obs_to_tensor(now["infos"][lane]["terminal_observation"])[0]
            self._final_value[lane] = self._unscaled(policy.predict_values(final))[0]
        recording.annotate(
            {"logprob": now["log_probs"], "value": self._unscaled(now["values"]), "final_value": self._final_value}
        )

    def _unscaled(self, values: Any) -> NDArray[np.float32]:
        """In the units of the true rewards, which VecNormalize divides by the returns' standard deviation."""
        normalizer = self.model.get_vec_normalize_env()
        is_scaled = normalizer is not None and normalizer.norm_reward
        scale = np.sqrt(normalizer.ret_rms.var + normalizer.epsilon) if is_scaled else 1
        return np.array(host(values).reshape(-1) * scale, np.float32)

    def _on_rollout_end(self) -> None:
        if self._is_on_policy and self._recording is not None:
            following = self._unscaled(self.locals["values"])
            self._recording.annotate_last({"final_value": np.where(self._done, self._final_value, following)})
            self._recording.iteration += 1

    def _on_training_end(self) -> None:
        self._finish("finished")

    def _finish(self, status: str) -> None:
        if self._recording is not None:
            recording, self._recording = self._recording, None
            self._tap.remove()
            recording.close(status)


def _source(model: Any) -> tuple[Any, Any]:
    """The VecEnv to record and its latest observations: under VecNormalize, or under SB3's own turning of images."""
    env = model.get_env()
    if (normalizer := model.get_vec_normalize_env()) is not None:
        return normalizer.venv, normalizer.get_original_obs()
    state = snapshot(env.observation_space, model._last_obs)
    if type(env).__name__ != "VecTransposeImage" or env.skip:
        return env, state
    if not isinstance(state, dict):
        return env.venv, np.moveaxis(state, 1, -1)
    return env.venv, state | {key: np.moveaxis(state[key], 1, -1) for key in env.image_space_keys}

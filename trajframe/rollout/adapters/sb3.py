"""A Stable-Baselines3 model, or its policy, as it is. Importing this module imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from trajframe.envs.masks import USUAL_MASK
from trajframe.errors import TrajframeError
from trajframe.kernels.types import Flags, Floats
from trajframe.rollout.adapters.base import Behavior, Decision, Situation, is_alike
from trajframe.table.spaces import Space, SpaceValues, stored_dtype


class SB3Behavior(Behavior):
    """It holds the policy and the model's VecNormalize, but not the model's environment, so a worker can be sent it.

    Actions, logprobs and values are all in the environment's own units.
    """

    action_space: Space

    def __init__(self, model: Any) -> None:
        policy = self._policy = getattr(model, "policy", model)
        self.name, self.kind = f"the {type(model).__name__} model", type(model).__name__
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        self._normalizer = None if model is policy else model.get_vec_normalize_env()
        self._stack = None if self._normalizer is None else _FrameStack.around(self._normalizer, model.get_env())
        self._exploration_rate = getattr(model, "exploration_rate", 0.0)
        self._is_actor_critic = hasattr(policy, "predict_values")
        self._soft_actor = policy.actor if hasattr(getattr(policy, "actor", None), "action_dist") else None
        self._takes_masks = any(kind.__name__ == "MaskableActorCriticPolicy" for kind in type(policy).__mro__)
        self._is_squashed = policy.squash_output and isinstance(self.action_space, spaces.Box)
        self._memory: Any = None
        self.remembers = hasattr(policy, "lstm_actor")
        self.gives_logprobs = (self._is_actor_critic or self._soft_actor is not None) and not self.remembers
        self.action_mask = USUAL_MASK if self._takes_masks else None
        self.gamma = getattr(model, "gamma", None) if self._is_actor_critic else None

    def for_block(self, action_space: Space, sampler: Space, *, is_alone: bool) -> Self:
        # The model's own bounds stay, as they define what a squashed output means.
        return super().for_block(self.action_space, sampler, is_alone=is_alone)

    def reads(self, space: Space) -> bool:
        return super().reads(space) or is_alike(self._policy.observation_space, _channels_first(space))

    def decide(self, now: Situation) -> Decision:
        policy, count = self._policy, len(now.valid)
        with self._inference(), _seeded(policy.device, now.rng):
            if getattr(self._soft_actor or policy, "use_sde", False):
                # With new noise on every step, the logprob is the action's true one given the state alone.
                policy.reset_noise(count)
            decision = self._act_and_value(now) if self._is_actor_critic else self._act(now)
        if self.gives_logprobs and (self._is_squashed or decision.logprob is None):
            # Near a bound, rounding the action moves its density a lot. This is that of the action as it is stored.
            decision.logprob = self._logprob(now.states, decision.action, now.masks)
        return decision

    def _act_and_value(self, now: Situation) -> Decision:
        policy, keywords = self._policy, self._mask_keywords(now.masks)
        if self.remembers:
            if self._memory is None:
                layers, _, size = policy.lstm_hidden_state_shape
                zeros = (torch.zeros(layers, len(now.valid), size, device=policy.device),) * 2
                self._memory = SimpleNamespace(pi=zeros, vf=zeros)
            starts = torch.tensor(now.first, dtype=torch.float32, device=policy.device)
            keywords |= {"lstm_states": self._memory, "episode_starts": starts}
        actions, values, logprobs, *memory = policy(
            self._inputs(now.states), deterministic=now.deterministic, **keywords
        )
        self._memory = memory[0] if memory else None
        actions = actions.cpu().numpy()
        actions = policy.unscale_action(actions) if self._is_squashed else actions
        return Decision(
            actions.astype(stored_dtype(self.action_space)), self._density(logprobs), self._unscaled(values)
        )

    def _act(self, now: Situation) -> Decision:
        self._mask_keywords(now.masks)
        actions = self._policy.predict(self._normalized(now.states), deterministic=now.deterministic)[0]
        if self._exploration_rate and not now.deterministic and isinstance(self.action_space, spaces.Discrete):
            explores = now.rng.random(len(actions)) < self._exploration_rate
            actions = np.where(explores, now.rng.integers(self.action_space.n, size=len(actions)), actions)
        return Decision(actions.astype(stored_dtype(self.action_space)))

    def values(self, now: Situation) -> Floats:
        if not self._is_actor_critic:
            raise TrajframeError(f"{self.name} has no function for the values of states, so it cannot be a critic.")
        with self._inference():
            return self._unscaled(self._policy.predict_values(self._inputs(now.states)))

    def _logprob(self, states: SpaceValues, actions: SpaceValues, masks: Flags | None) -> Floats:
        policy, keywords = self._policy, self._mask_keywords(masks) if self._takes_masks else {}
        scaled = policy.scale_action(actions) if self._is_squashed else actions
        rows = scaled if isinstance(self.action_space, spaces.Discrete) else scaled.reshape(len(scaled), -1)
        with self._inference():
            if self._soft_actor is None:
                distribution = policy.get_distribution(self._inputs(states), **keywords)
            else:
                mean, log_std, more = self._soft_actor.get_action_dist_params(self._inputs(states))
                distribution = self._soft_actor.action_dist.proba_distribution(mean, log_std, **more)
            return self._density(distribution.log_prob(torch.tensor(rows, dtype=torch.float32, device=policy.device)))

    def _mask_keywords(self, masks: Flags | None) -> dict[str, Any]:
        if masks is not None and not self._takes_masks:
            raise TrajframeError(f"{self.name} cannot follow an action mask. sb3-contrib's MaskablePPO can.")
        return {} if masks is None else {"action_masks": masks}

    @contextmanager
    def _inference(self) -> Iterator[None]:
        if self._policy.training:
            self._policy.set_training_mode(False)
        # As with our own networks, the last bits of a product must not depend on the threads that a process has.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.no_grad():
                yield
        finally:
            torch.set_num_threads(threads)

    def _normalized(self, states: SpaceValues) -> SpaceValues:
        if self._stack is not None:
            return self._stack.normalized(states, self._normalizer)
        return states if self._normalizer is None else self._normalizer.normalize_obs(states)

    def _inputs(self, states: SpaceValues) -> Any:
        try:
            return self._policy.obs_to_tensor(self._normalized(states))[0]
        except (ValueError, LookupError, AssertionError) as error:
            raise TrajframeError(f"{self.name} cannot read these states: {error}") from error

    def _density(self, logprobs: Any) -> Floats:
        numbers: Floats = logprobs.cpu().numpy()
        return numbers - np.float32(log_stretch(self._policy))

    def _unscaled(self, values: Any) -> Floats:
        numbers: Floats = values.cpu().numpy().reshape(-1)
        return numbers * np.float32(reward_scale(self._normalizer))


@dataclass(frozen=True)
class _FrameStack:
    """A VecFrameStack around a VecNormalize, whose statistics are then those of a single frame.

    `axes` has the axis along which each key of a Dict is stacked. A Box has the one key None.
    """

    frames: int
    axes: dict[str | None, int]

    @classmethod
    def around(cls, normalizer: Any, env: Any) -> Self | None:
        """The stack among the wrappers from `env` inward to `normalizer`, if there is one."""
        while env is not normalizer and "venv" in vars(env):
            if isinstance(env, VecFrameStack):
                parts = getattr(env.stacked_obs, "sub_stacked_observations", {None: env.stacked_obs})
                return cls(env.stacked_obs.n_stack, {key: part.stack_dimension for key, part in parts.items()})
            env = env.venv
        return None

    def normalized(self, states: SpaceValues, normalizer: Any) -> SpaceValues:
        """Each frame normalised alone. Zero frames before the first real one are padding, which SB3 leaves at zero."""
        is_box = None in self.axes
        pieces = {key: np.split(states if is_box else states[key], self.frames, x) for key, x in self.axes.items()}
        has_begun: Any = False
        for index in range(self.frames):
            raw = {key: frames[index] for key, frames in pieces.items()}
            has_begun |= np.any([part.reshape(len(part), -1).any(axis=1) for part in raw.values()], axis=0)
            is_real = has_begun | (index == self.frames - 1)
            scaled = {None: normalizer.normalize_obs(raw[None])} if is_box else normalizer.normalize_obs(raw)
            for key, part in scaled.items():
                pieces[key][index] = part * is_real.reshape(-1, *[1] * (part.ndim - 1))
        stacked = {key: np.concatenate(pieces[key], axis) for key, axis in self.axes.items()}
        return stacked[None] if is_box else stacked


def log_stretch(policy: Any) -> float:
    """What to subtract from a policy's logprobs: stretching squashed actions from [−1, 1] thins their density."""
    space = policy.action_space
    is_squashed = policy.squash_output and isinstance(space, spaces.Box)
    return float(np.log((space.high - space.low) / 2).sum()) if is_squashed else 0.0


def reward_scale(normalizer: Any) -> float:
    """What a VecNormalize, or None, now divides the rewards by, and so the values."""
    return 1.0 if normalizer is None else float(normalizer.unnormalize_reward(1.0))


@contextmanager
def _seeded(device: Any, rng: np.random.Generator) -> Iterator[None]:
    """SB3 samples from torch's global generator. It is seeded from `rng` for a while, and then put back."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(int(rng.integers(2**63)))
        yield


def _channels_first(space: Space) -> Space:
    """SB3 turns images this way round before its policy sees them."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _channels_first(part)) for key, part in space.items()])
    is_image = isinstance(space, spaces.Box) and is_image_space(space) and np.argmin(space.shape) != 0
    return VecTransposeImage.transpose_space(space) if is_image else space

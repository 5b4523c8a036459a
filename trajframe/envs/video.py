"""One episode as an MP4 or GIF, rendered with no display."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium
import numpy as np
from numpy.typing import NDArray

from trajframe.envs.task import GymEnv, Task, environment_error
from trajframe.errors import TrajframeError, import_extra, install_hint, option
from trajframe.store.files import AnyPath, StrPath, atomic_file, user_path, writing

# Viewers slow down a GIF whose frames are shorter than 20 ms, and a GIF is built in memory.
_GIF_RATE, _GIF_FRAMES = 25, 1000
DEFAULT_FRAME_RATE = 30


def video_path(path: StrPath) -> AnyPath:
    checked = user_path(path)
    if checked.suffix.lower() not in (".mp4", ".gif"):
        raise TrajframeError(f"{option('video')} takes a name that ends in .mp4 or .gif, not {checked.name!r}.")
    return checked


def for_drawing(task: Task) -> Task:
    """The task whose environments `render` can draw, with no display."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    return replace(task, env_args=task.env_args | {"render_mode": "rgb_array"}, is_vectorized=False, stepper=None)


def frame_rate(env: GymEnv) -> float:
    return env.metadata.get("render_fps") or DEFAULT_FRAME_RATE


def save_video(path: AnyPath, frames: Iterator[NDArray[np.uint8]], rate: float) -> None:
    """Write a `video_path`, in place of any file that is there."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path, replace=True) as temporary:
        (write_gif if path.suffix.lower() == ".gif" else _write_mp4)(temporary, frames, rate)


@functools.cache
def _choose_offscreen_gl() -> None:
    if sys.platform != "linux" or os.environ.keys() & {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"}:
        return
    # A backend that fails can abort the process, and spoils the next one tried, so each is tried in a child.
    for backend in ("egl", "osmesa"):
        chosen = {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
        trial = [sys.executable, "-c", "import mujoco; mujoco.GLContext(8, 8).make_current()"]
        if subprocess.run(trial, env=os.environ | chosen, capture_output=True).returncode == 0:
            os.environ.update(chosen)
            return
    raise TrajframeError("MuJoCo needs EGL or OSMesa to draw with no display. On Debian: apt-get install libosmesa6")


def render(task: Task, env: GymEnv) -> NDArray[np.uint8]:
    if env.unwrapped.render_mode is None:  # a user's function made it, and takes no arguments
        env.unwrapped.render_mode = "rgb_array"
    if hasattr(env.unwrapped, "mujoco_renderer"):
        _choose_offscreen_gl()
    try:
        frame: Any = env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise TrajframeError(f"drawing {task.id} needs the video extra. {install_hint('video')}") from error
    except Exception as error:
        raise environment_error(task.id, "in render", error) from error
    if not isinstance(frame, np.ndarray) or frame.shape[2:] != (3,):
        raise TrajframeError(f"{task.id} does not draw RGB frames. A video needs its render_mode='rgb_array'.")
    return np.ascontiguousarray(frame, np.uint8)


def _write_mp4(path: Path, frames: Iterator[NDArray[np.uint8]], rate: float) -> None:
    ffmpeg = import_extra("imageio_ffmpeg", extra="video", purpose="an MP4")
    first = next(frames)
    size = (first.shape[1], first.shape[0])
    encoder = ffmpeg.write_frames(str(path), size, fps=rate, macro_block_size=2, output_params=["-f", "mp4"])
    with closing(encoder):
        encoder.send(None)
        encoder.send(first)
        for frame in frames:
            encoder.send(frame)


def write_gif(path: Path | BinaryIO, frames: Iterator[NDArray[np.uint8]], rate: float) -> None:
    image = import_extra("PIL.Image", extra="video", purpose="a GIF")
    every, pictures = max(1, round(rate / _GIF_RATE)), []
    for number, frame in enumerate(frames):
        if number % every == 0:
            pictures.append(image.fromarray(frame).quantize(method=image.Quantize.FASTOCTREE))
        if len(pictures) > _GIF_FRAMES:
            pictures, every = pictures[::2], every * 2
    pictures[0].save(path, "GIF", save_all=True, append_images=pictures[1:], duration=1000 * every / rate, loop=0)

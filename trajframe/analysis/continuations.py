"""Runs that continue one model's training, as its several `learn` calls in Stable-Baselines3 do, are one seed."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import polars as pl

from trajframe.analysis.progress import episodes_of, read_episodes
from trajframe.errors import note, warn
from trajframe.formats.errors import listed
from trajframe.formats.sources import Run


def joined(runs: Sequence[Run], labels: Sequence[Hashable]) -> dict[int, Run]:
    """Each model's runs as one, by the position of its first. Only runs of one label and environment are joined.

    A run continues the one whose id is its setting `continues`. Without that setting, it continues a run of the same
    algorithm and seed that ended on the `global_step` before its first.
    """
    read_episodes(runs)
    chains = {place: [place] for place in range(len(runs))}
    ids = {(labels[place], run.info.env, run.info.run_id): place for place, run in enumerate(runs)}
    clocks = [_clock(run) for run in runs]
    ending: dict[Hashable, list[int]] = {}
    for place, run in enumerate(runs):
        ending.setdefault((labels[place], run.info.env, run.info.algo, run.info.seed, clocks[place][1]), []).append(
            place
        )
    first_of, doubtful = list(chains), []
    for place, run in enumerate(runs):
        info, began = run.info, clocks[place][0]
        before = ids.get((labels[place], info.env, str(info.settings.get("continues"))))
        adjacent = ending.get((labels[place], info.env, info.algo, info.seed, began)) if began else None
        if before is None and adjacent:
            if info.algo is None:
                doubtful.append(info.run)
                continue
            before = adjacent.pop(0)
        # Two runs that branch from one are not one seed, so only the last of a chain can be continued.
        if before is not None and (first := first_of[before]) != place and chains[first][-1] == before:
            for later in chains.pop(place):
                chains[first].append(later)
                first_of[later] = first
    if doubtful:
        warn(
            f"{listed(doubtful, 3)} began on the global_step at which another run ended, and may be the same seed. "
            "If one model made them, pass the folder that tj.SB3Recorder wrote, where they count as one run."
        )
    if later_runs := [runs[place].info.run for chain in chains.values() for place in chain[1:]]:
        note(f"one model is one seed, so these are joined to the runs that they continue: {listed(later_runs, 3)}.")
    return {first: _as_one([runs[place] for place in chain]) for first, chain in chains.items()}


def _clock(run: Run) -> tuple[int, int]:
    """The `global_step` of the first row, and the one after the last. A run without that column begins at 0."""
    table = episodes_of(run)
    return table["began"].fill_null(0).to_numpy().min(initial=2**62), table["ended"].to_numpy().max(initial=0)


def _as_one(chain: Sequence[Run]) -> Run:
    """The runs' steps on one clock. Only `steps` covers them all: `batches` is still the first run's."""
    if len(chain) == 1:
        return chain[0]
    parts, episode, clock = [], 0, 0
    for run in (run for run in chain if episodes_of(run).height):
        began, ended = _clock(run)
        shift = max(clock - began, 0)
        renumbered = pl.col("episode") + episode, pl.col("global_step") + shift
        parts.append(run.steps.with_columns(*renumbered, run=pl.lit(chain[0].info.run)))
        episode, clock = episode + episodes_of(run)["episode"].to_numpy().max() + 1, ended + shift
    return replace(chain[0], stored=None, _scan=lambda: pl.concat(parts or [chain[0].steps], how="diagonal_relaxed"))

"""The algorithms that can be trained. `--help` reads this module, so it names their code and imports none of it."""

from typing import NamedTuple


class AlgorithmEntry(NamedTuple):
    """`code` is a subclass of `Algorithm`, as "module:Class" within `learn/algorithms/`.

    `code_with_reuse` takes its place if `reuse` is set. `tuned_as` names another algorithm whose table in tuned.toml
    applies. An algorithm that `imitates` is a method of `imitate`, and is made with the arguments of `Cloning`.
    """

    code: str
    code_with_reuse: str | None = None
    tuned_as: str | None = None
    imitates: bool = False


ALGORITHMS = {
    "trpo": AlgorithmEntry("trpo:TRPO", code_with_reuse="reuse:Reuse"),
    "tnpg": AlgorithmEntry("trpo:TNPG", code_with_reuse="reuse:ReuseTNPG", tuned_as="trpo"),
    "ppo": AlgorithmEntry("ppo:PPO"),
    "bc": AlgorithmEntry("cloning:Cloning", imitates=True),
    "gail": AlgorithmEntry("gail:GAIL", imitates=True),
}


def algorithm_names(*, imitates: bool) -> list[str]:
    """The methods of `imitate`, or else the algorithms of `train`."""
    return [name for name, entry in ALGORITHMS.items() if entry.imitates == imitates]

"""The estimators that `recompute` offers. `--help` reads this module, so it names their code and imports none of it."""

from trajframe.errors import TrajframeError

# Each is a subclass of `Estimator`, as "module:Class" within this package.
ESTIMATORS = {
    "gae": "estimators:GAE",
    "td_error": "estimators:TDError",
    "nstep": "estimators:NStep",
    "vtrace": "estimators:VTraceTargets",
    "returns": "estimators:Returns",
}
_ALIASES = {
    "td": "td_error",
    "nstep_returns": "nstep",
    "n_step": "nstep",
    "v_trace": "vtrace",
    "lambda_returns": "gae",
}


def require_estimator(name: str) -> str:
    """The key in `ESTIMATORS` that `name` spells."""
    plain = str(name).lower().replace("-", "_")
    if (key := _ALIASES.get(plain, plain)) not in ESTIMATORS:
        raise TrajframeError(f"no estimator is called {name!r}. Choose from {', '.join(ESTIMATORS)}.")
    return key

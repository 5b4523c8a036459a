"""Statistics as polars expressions, for `select`, `over` and `group_by().agg`."""

import polars as pl


def _numbers(column: str | pl.Expr) -> pl.Expr:
    return (pl.col(column) if isinstance(column, str) else column).cast(pl.Float64)


def iqm(x: str | pl.Expr) -> pl.Expr:
    """The interquartile mean: that of the values left when the lowest and the highest ⌊n/4⌋ are dropped.

    It keeps the name of `x`. Nulls are ignored, no values give null, and any NaN gives NaN.

    >>> pl.DataFrame({"score": [1, 2, 4, 1000]}).select(tj.iqm("score")).item()
    3.0
    """
    values = _numbers(x).drop_nulls()
    cut = values.len() // 4
    middle = values.sort().slice(cut, values.len() - 2 * cut).mean()
    # NaN sorts last, so it would be trimmed away unseen.
    return middle + pl.when(values.is_nan().any()).then(float("nan")).otherwise(0.0)


def explained_variance(prediction: str | pl.Expr, target: str | pl.Expr) -> pl.Expr:
    """1 − Var(target − prediction) / Var(target), named `explained_variance`: 1 is perfect, 0 as good as a constant.

    Rows where either is null are ignored. A constant target gives NaN.

    >>> pl.DataFrame({"value": [1, 2], "target": [0, 2]}).select(tj.explained_variance("value", "target")).item()
    0.75
    """
    residual = _numbers(target) - _numbers(prediction)
    known = _numbers(target).filter(residual.is_not_null())
    # The variance of a constant need not round to zero.
    is_constant = known.min() == known.max()
    explained = 1 - residual.var(ddof=0) / known.var(ddof=0)
    return pl.when(is_constant).then(float("nan")).otherwise(explained).alias("explained_variance")

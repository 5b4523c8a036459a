"""Remake docs/scores.md's table and learning curves.

trajframe suite tuned --seeds 10-12 --out RUNS
python -m benchmarks.scores RUNS
"""

import re
import sys
from pathlib import Path

import polars as pl

import trajframe as tj

DOCS = Path(__file__).parent.parent / "docs"
# At a million steps: sb3-contrib's documentation, then Tianshou's. For the classic tasks: rl-zoo's, at 100,000.
PUBLISHED = {
    "Acrobot-v1": "−83",
    "Pendulum-v1": "−175",
    "MountainCar-v0": "−107",
    "InvertedPendulum-v5": "–; 1000",
    "InvertedDoublePendulum-v5": "–; 8435",
    "Reacher-v5": "–; −5.1",
    "HalfCheetah-v5": "1803; 4471",
    "Hopper-v5": "3372; 2046",
    "Walker2d-v5": "4502; 3827",
    "Ant-v5": "3554; 2867",
    "Swimmer-v5": "359; 41",
    "Humanoid-v5": "–; 810",
}


def figure(score: float) -> str:
    return f"{score:.{1 if abs(score) < 100 else 0}f}".replace("-", "−")


def main(source: str) -> None:
    runs = tj.runs(source).filter(status="finished").sort("seed")
    scores = [tj.evaluate(Path(source) / run, seed=seed)["mean_return"] for run, seed in runs["run", "seed"].rows()]
    runs = runs.with_columns(score=pl.Series(scores), steps=pl.col("settings").struct.field("n_steps"))
    lines = ["| task | steps | mean | each seed | published |", "| --- | ---: | ---: | --- | --- |"]
    for env, published in PUBLISHED.items():
        if (own := runs.filter(env=env)).height:
            each = ", ".join(map(figure, own["score"]))
            lines.append(
                f"| {env} | {own['steps'].max():,} | **{figure(own['score'].mean())}** | {each} | {published} |"
            )
    page, table = DOCS / "scores.md", "\n".join(lines)
    text = re.sub(r"(?s)(?<=<!-- scores -->\n).*(?=<!-- end -->)", table + "\n", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    tj.plot.learning_curve(source).save(DOCS / "images" / "scores.png")
    print(table)


if __name__ == "__main__":
    main(*sys.argv[1:])

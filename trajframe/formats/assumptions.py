"""Telling the user what was assumed in reading a table."""

from collections import Counter

from trajframe.errors import counted, note, warn
from trajframe.formats.cutting import Rules
from trajframe.formats.endings import ends_are_assumed
from trajframe.formats.names import Match
from trajframe.formats.outline import FILE, MARKERS
from trajframe.formats.raw import listed

_MEANINGS = {
    "lane": "the index of the parallel environment",
    "start": "the flag of an episode's first step",
    "next_state": "the next state",
    "next_value": "the next state's value",
    "prob": "exp(logprob)",
}


def tell_of_layout(rules: Rules, *, clock: Match | None, passed_over: list[str], files: int) -> None:
    layout, said = rules.layout, []
    renamed = [f"{match} as {_MEANINGS.get(role, role)}" for role, match in layout.items() if str(match) != role]
    if renamed:
        said.append(f"read {'; '.join(renamed)}")
    if passed_over:
        said.append(f"left {listed(passed_over)} as it is")
    if clock is not None:
        said.append(f"{clock} runs on from one episode into the next, so steps are counted afresh")
    if rules.first_step:
        said.append(f"{layout['step']} counts from 1, so 1 is taken off")
    if not layout.keys() & MARKERS and not rules.time_limit:
        said.append("nothing else says where episodes end, so each file is one, unfinished")
    elif files > 1 and FILE not in rules.outline.keys and not layout.keys() & {"episode", "step", "start"}:
        said.append(f"the {files:,} files follow one another, so an episode that one leaves open goes on in the next")
    if rules.outline.is_interleaved and layout.keys() & {"lane", "run", *MARKERS} == {"episode"}:
        said.append(
            f"the rows that share a value of {layout['episode']} are one episode, though they lie apart "
            "(if ids restart for each seed or worker, name that column with --column run=NAME or --column lane=NAME)"
        )
    if "reward" not in layout and not rules.allows_gaps:
        said.append("found no rewards (name their column with --column reward=NAME)")
    if said:
        note(f"{rules.label}: {'. '.join([said[0], *map(_as_sentence, said[1:])])}.")


def _as_sentence(text: str) -> str:
    first_word = text.partition(" ")[0]
    return text[0].upper() + text[1:] if first_word in ("left", "nothing", "the", "found") else text


def tell_of_episodes(rules: Rules, tally: Counter[str]) -> None:
    label, layout = rules.label, rules.layout
    if count := tally["closing rows"]:
        note(f"{label}: {counted(count, 'row')} held only a state, which is taken as the final state of the episode.")
    if count := tally["assumed terminated"]:
        remedy = "If a time limit cut episodes short, give it with --time-limit N."
        if "truncated" in layout or rules.time_limit:
            remedy = f"Those {'so flagged' if 'truncated' in layout else 'at the time limit'} count as truncated."
        last = " No flag tells whether the last episode was over; it is taken to be." * ends_are_assumed(layout)
        note(f"{label}: {counted(count, 'episode end')} counted as terminated. {remedy}{last}")
    if "terminated" in layout and not layout.keys() & {"done", "truncated"} and not rules.time_limit:
        note(
            f"{label}: no column flags time-outs, so only {layout['terminated']} ends an episode. "
            "If a time limit cut episodes short, give it with --time-limit N."
        )
    if (count := tally["headless"]) and not rules.allows_gaps:
        how = (
            "" if rules.knows_heads else " Their steps are counted from 1, so a time limit cannot tell their time-outs."
        )
        note(f"{label}: {counted(count, 'episode')} began before the table did, and cannot count as complete.{how}")
    if count := tally["jumps"]:
        warn(
            f"{label}: at {counted(count, 'step')} within episodes, {layout['next_state']} is not the next row's "
            f"{layout['state']}; it is kept there as final_state. If time-outs are not flagged, give --time-limit N. "
            "If environments are interleaved, name their column with --column lane=NAME."
        )

"""A request to a language model in plain words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dojoc.report import sentences
from dojoc.report.text import counted, dollars, duration, percent
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.machine.units import format_bytes, format_seconds, format_si


def generation_lines(result: Mapping[str, Any], machine: Machine | Rdu) -> list[str]:
    users, length = counted(result["batch"], "user"), result["prompt_tokens"] + result["new_tokens"]
    rate = f"{result['tokens_per_second_per_user']:,.1f} tokens a second"
    if result["batch"] > 1:
        rate += f" for each user, and {result['tokens_per_second']:,.0f} in all"
    topics = {
        "Target": sentences.target(machine),
        "Request": [
            f"{counted(result['prompt_tokens'], 'token')} of prompt and {result['new_tokens']:,} new, for {users}: "
            f"{duration(result['request_seconds'])} (modelled)."
        ],
        "First token": [f"{duration(result['first_token_seconds'])}.", *_step("The prefill", result["prefill"])],
        "Each further": [f"{format_seconds(result['token_seconds'])}: {rate}.", *_step("It", result["decode"])],
        "Memory": [
            f"The weights take {format_bytes(result['weight_bytes'])}, and the cache "
            f"{format_bytes(result['cache_bytes'])} at {length:,} tokens.",
            f"There is room for {counted(result['largest_batch'], 'user')} at that length.",
        ],
        "Cost": [
            f"{format_si(result['joules_per_token'], 'J')} a new token, and for a million "
            f"{dollars(result['dollars_per_million_tokens'])} (from assumed constants)."
        ],
        "Notes": list(filter(None, [*result["notes"], machine.caveat])),
        "Text": (result.get("text") or "").splitlines(),
    }
    return sentences.topic_lines({title: lines for title, lines in topics.items() if lines})


def _step(subject: str, summary: Mapping[str, Any]) -> list[str]:
    return [
        f"{subject} takes {summary['step_seconds'] / summary['bound_seconds']:,.2f} times its bound, "
        f"at {percent(summary['utilization'])} of the peak. {sentences.traffic(summary)}",
        sentences.limits(summary),
    ]

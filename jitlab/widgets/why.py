"""How the answer of `why` shows itself."""

import itertools

from jitlab.core.report import Why
from jitlab.widgets.markup import panel, printable, prose, table, tag


def _verdict(answer: Why) -> tuple[str, str]:
    if answer.hit:
        return "Hit", f"this call of `{answer.target}` would reuse graph {answer.graph}."
    return "Miss", f"no cached graph of `{answer.target}` fits this call."


def text(answer: Why) -> str:
    lines = [": ".join(_verdict(answer))]
    for graph, failures in itertools.groupby(answer.failures, lambda failure: failure.graph):
        lines.append(f"Graph {graph}:")
        lines += [f"    {f.text}" + (f" ({f.location})" if f.location else "") for f in failures]
    return printable("\n".join([*lines, *answer.notes]))


def mimebundle(answer: Why) -> dict[str, str]:
    word, sentence = _verdict(answer)
    parts = [
        tag("p", tag("b", word, kind="good" if answer.hit else "warning"), prose(f": {sentence}"))
    ]
    if answer.failures:
        rows = [(f.graph, prose(f.text), str(f.location or "")) for f in answer.failures]
        parts.append(table(("Graph", "Failing guard", "Because of"), rows))
    parts += [tag("p", prose(note), kind="muted") for note in answer.notes]
    return {"text/plain": text(answer), "text/html": panel(*parts)}

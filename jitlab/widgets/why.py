"""The wording of the answer of `why`."""

import itertools

from jitlab.core.report import Why
from jitlab.widgets.measured import Block, Remark, Sheet


def sheet_of(answer: Why) -> Sheet:
    if answer.hit:
        headline = f"Hit: this call of `{answer.target}` would reuse graph {answer.graph}."
    else:
        headline = f"Miss: no cached graph of `{answer.target}` fits this call."
    sheet = Sheet("Why", headline, "good" if answer.hit else "warning")
    for graph, failures in itertools.groupby(answer.failures, lambda failure: failure.graph):
        reasons: list[Block] = [Remark(each.text, location=each.location) for each in failures]
        sheet.blocks.append(Remark("", label=f"Graph {graph}:", details=reasons))
    sheet.add_small_print([], answer.notes)
    return sheet

"""Keeps the partial results of float16 and bfloat16 in float32, so that a reduction is rounded once, at its end.

An algorithm leaves a partial result wherever it has room, mostly in the output, where it could overflow or lose its
small terms. `widen` moves each to a window that is encoded as float32. That is sent as it is, and its reader learns so
from the header. This suits any plan that only reduces and sends its partial results, and never copies or forwards one.
"""

from .._engine import Buffer
from .plan import Plan, Reduce, Send, Span, Step

NARROW_FLOATS = ("float16", "bfloat16")
WIDE_ITEMSIZE = 4


def codec_for(op: str | None, dtype: str) -> str:
    """Return the codec for partial results, or "" for none. A minimum or a maximum is exact anyway."""
    return "float32" if dtype in NARROW_FLOATS and op in ("sum", "avg", "prod") else ""


def widen(plan: Plan) -> Plan:
    windows: dict[tuple[Span, bool], int] = {}
    partial: set[Span] = set()  # the spans whose latest value is a partial result

    def place(span: Span, wide: bool) -> Span:
        if not wide and span.buffer is not Buffer.WINDOW:
            return span
        return Span(Buffer.WINDOW, windows.setdefault((span, wide), len(windows)), span.length, wide)

    widened = []
    for steps in plan:
        earlier = partial.copy()  # a send reads what earlier rounds left
        moved: list[Step] = []
        for step in steps:
            if isinstance(step, Send):
                moved.append(step._replace(span=place(step.span, step.span in earlier)))
            elif isinstance(step, Reduce):
                inputs = tuple(place(each, each in partial) if isinstance(each, Span) else each for each in step.inputs)
                (partial.discard if step.final else partial.add)(step.span)
                moved.append(step._replace(span=place(step.span, not step.final), inputs=inputs))
            else:
                partial.discard(step.span)
                moved.append(step._replace(span=place(step.span, False)))
        widened.append(moved)
    return widened

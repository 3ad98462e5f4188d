"""Each kind of recompile is one record: what changed, a test on the facts, and its remedies."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from jitlab.core.findings._remedies import DYNAMO, setting
from jitlab.core.report import GuardFailure, Remedy, Report
from jitlab.core.report.causes import RecompileKind
from jitlab.core.report.guards import MAPPINGS, Change, is_inference_change

_DYNAMIC = {"dynamic": "True"}
_OPEN_INTS = setting({f"{DYNAMO}.allow_unspec_int_on_nn_module": "True"})
_TOGETHER = Remedy("Each layer with a value of its own gets a graph. Compile the layers together.")
_PARAMETER = re.compile(r"check_tensor\(.*, Parameter, .* size=\[([\d, ]*)\]")
_PAD = Remedy("Pad to a few fixed sizes.")


class Seen(NamedTuple):
    failure: GuardFailure
    report: Report
    repeated: bool
    """The value has forced several recompiles."""

    @property
    def hasher(self) -> str | None:
        """Only `jitlab.aot` has one. It has none of Dynamo's options, which most advice names."""
        return next((target.options.get("hasher_type") for target in self.report.targets), None)

    def is_within(self, *classes: str) -> bool:
        """Whether the value is reached through an instance of a class whose name starts so."""
        return any(each.startswith(classes) for each in self.failure.owners)

    @property
    def is_int_on_module(self) -> bool:
        return self.failure.group == "module" and self.failure.actual.lstrip("-").isdigit()

    @property
    def is_int_argument(self) -> bool:
        return self.failure.group == "argument" and self.failure.actual.lstrip("-").isdigit()

    @property
    def was_open(self) -> bool:
        failure = self.failure
        graphs = (graph for graph in self.report.graphs if graph.id == failure.graph)
        return failure.pinned or any(s.source == failure.source for g in graphs for s in g.symbols)


class Record(NamedTuple):
    """In the remedies' texts, `{operand}` is the value that changed."""

    kind: RecompileKind
    changes: tuple[Change, ...]
    """It is empty if any will do."""
    remedies: list[Remedy]
    when: Callable[[Seen], object] = lambda seen: True


def _says(*texts: str) -> list[Remedy]:
    return [*map(Remedy, texts)]


def is_special_size(failure: GuardFailure) -> bool:
    return failure.cause == "size" and bool({failure.expected, failure.actual} & {"0", "1"})


def _is_of_a_layer(seen: Seen) -> bool:
    return seen.failure.of_other_module and not seen.failure.state


def _follows_a_parameter(seen: Seen) -> bool:
    """Whether a parameter had the size that was fixed, and has another shape in another graph."""
    frame = next((g.frame for g in seen.report.graphs if g.id == seen.failure.graph), None)
    shapes: dict[str, dict[str, str]] = {}
    for graph in (each for each in seen.report.graphs if each.frame == frame):
        for guard in graph.guards:
            if found := _PARAMETER.match(guard.code):
                shapes.setdefault(guard.source, {})[graph.id] = found[1]
    varying = (each for each in shapes.values() if len({*each.values()}) > 1)
    sizes = (size for each in varying for size in each.get(seen.failure.graph, "").split(", "))
    return seen.failure.pinned and seen.failure.expected in sizes


def _fills_a_dictionary(seen: Seen) -> bool:
    return bool(seen.failure.state and seen.failure.state.base in MAPPINGS)


def _is_own_cache(seen: Seen) -> bool:
    """Whether the code also reads the dictionary that it fills, which one of its guards shows."""
    if (state := seen.failure.state) is None:
        return False
    if seen.failure.group == "argument" and seen.failure.code.startswith("len("):
        return False  # Of one that is handed in, the length shows only that it is written.
    name = state.name
    if seen.failure.cause == "value" and seen.failure.source.startswith(f"{name}["):
        return False  # An entry has changed, and a cache only adds them.
    guards = (guard for graph in seen.report.graphs for guard in graph.guards)
    reads = (
        each.source.startswith(f"{name}[") or (each.source == name and "_contains(" in each.code)
        for each in guards
    )
    # A `defaultdict` is read to be appended to.
    return _fills_a_dictionary(seen) and state.type != "defaultdict" and any(reads)


def _is_cache_length(seen: Seen) -> bool:
    is_static = seen.is_within("transformers.cache_utils.Static")
    return is_static and (seen.repeated or seen.failure.source.endswith(".max_cache_len"))


RECORDS = [
    Record(
        "aot-static-size",
        ("size",),
        _says('With `hasher_type="DynamicShapeHasher"`, one graph serves all sizes from 2 up.'),
        lambda seen: seen.hasher == "StaticShapeHasher",
    ),
    Record(
        "aot-pinned-size",
        ("size",),
        _says(
            "The trace needed this size as a Python number, or a branch depended on it. A size "
            "of 0 or 1 always gets a graph of its own."
        ),
        lambda seen: seen.hasher,
    ),
    Record(
        "aot-value",
        ("value",),
        _says("Each value gets a graph. If it keeps changing, pass it as a tensor."),
        lambda seen: seen.hasher and not seen.failure.source.endswith(".training"),
    ),
    Record(
        "break-result",
        (),
        _says(
            "It is computed before a graph break, and differs between calls. Keep it a tensor, "
            "of one shape."
        ),
        lambda seen: seen.failure.from_break,
    ),
    Record(
        "tied-sizes",
        (),
        [
            setting(
                {"torch.fx.experimental._config.use_duck_shape": "False"},
                ": these two sizes were equal in the first call, so torch gave them one symbol",
            ),
            Remedy("Make the first call with sizes that differ."),
        ],
        lambda seen: seen.failure.by_chance,
    ),
    Record(
        "cache-length",
        ("size", "value"),
        _says(
            "A static cache is as long as the longest sequence so far, and each length gets a "
            "graph. Give `generate()` a `max_cache_len` that fits all your calls."
        ),
        _is_cache_length,
    ),
    Record(
        "own-cache",
        (),
        _says(
            "Drop the cache `{operand}`, and compute its value in every call: each key is "
            "compiled in, and gets up to two graphs.",
            "Look the value up outside the compiled function, and pass it in.",
        ),
        _is_own_cache,
    ),
    Record(
        "growing-container",
        ("length", "keys"),
        _says(
            "The code only writes to `{operand}`, but its length is compiled in. Give it its keys "
            "before the first call, with any values."
        ),
        lambda seen: _fills_a_dictionary(seen) and not seen.repeated,
    ),
    Record(
        "growing-container",
        ("length", "keys"),
        [
            Remedy(
                "Each length gets a graph. Return the value, and add it to `{operand}` outside "
                "the compiled function.",
                rewrite="effects.moved_to_the_end",
            )
        ],
        lambda seen: seen.failure.state,
    ),
    # Sizes.
    Record(
        "static-parameter",
        ("size",),
        [
            setting(
                {f"{DYNAMO}.force_parameter_static_shapes": "False"},
                ": `{operand}` is an `nn.Parameter`, whose shape is compiled in even under "
                "`--dynamic`",
            )
        ],
        lambda seen: seen.failure.operand and seen.failure.operand.kind == "parameter",
    ),
    Record(
        "static-parameter",
        ("size",),
        [
            setting(
                {f"{DYNAMO}.force_parameter_static_shapes": "False"},
                ": `{operand}` must match an `nn.Parameter` that differs from call to call, and "
                "the shape of one is compiled in even under `--dynamic`",
            )
        ],
        _follows_a_parameter,
    ),
    Record(
        "static-attribute",
        ("size",),
        [
            setting(
                {
                    f"{DYNAMO}.force_nn_module_property_static_shapes": "False",
                    f"{DYNAMO}.force_parameter_static_shapes": "False",  # It covers buffers.
                },
                ": `{operand}` is a module's own tensor, whose shape is compiled in even under "
                "`--dynamic`",
            ),
            Remedy("Give it a fixed size, and write into a part of it."),
        ],
        lambda seen: seen.failure.group == "module" and not seen.failure.pinned and seen.repeated,
    ),
    Record(
        "special-size",
        ("size",),
        _says("Sizes 0 and 1 always get a graph of their own. This happens once for each."),
        lambda seen: is_special_size(seen.failure),
    ),
    Record(
        "size-range",
        ("size",),
        _says("This line depends on how large the size is, so each range of sizes gets a graph."),
        lambda seen: not seen.failure.expected,
    ),
    Record(
        "static-option",
        ("size", "value"),
        [
            Remedy(
                "Dynamic sizes are turned off, so each size or int gets a graph. Drop "
                "`--no-dynamic`.",
                options=_DYNAMIC,
            )
        ],
        lambda seen: (
            seen.report.environment.config.get(f"{DYNAMO}.automatic_dynamic_shapes") == "False"
            and (seen.failure.cause == "size" or seen.is_int_argument)
        ),
    ),
    Record(
        "pinned-size",
        ("size",),
        [
            Remedy(
                "This line fixes the size, so each size gets its own graph. Write it with tensor "
                "operations that take the size as it is, and make no Python number or list of it.",
                rewrite="values.arange",
            ),
            _PAD,
        ],
        lambda seen: seen.was_open,
    ),
    Record(
        "static-size",
        ("size",),
        [
            Remedy(
                "Dynamo keeps this size static, as it does for a tensor that is marked so. Make "
                "`{operand}` once at its largest size."
            ),
            _PAD,
            Remedy(
                "To find the line that fixes the size, use `torch._dynamo.mark_dynamic`, which "
                "raises there."
            ),
        ],
        lambda seen: seen.repeated,
    ),
    Record(
        "new-size",
        ("size",),
        [
            Remedy(
                "If the size varies, `--dynamic` or `torch._dynamo.mark_dynamic` compiles once "
                "for all sizes from 2 up.",
                options=_DYNAMIC,
            )
        ],
    ),
    # Plain values.
    Record(
        "train-mode",
        ("value",),
        _says("Expected: train and eval mode each get a graph."),
        lambda seen: seen.failure.source.endswith(".training"),
    ),
    Record(
        "flag",
        ("value",),
        _says(
            "Each of the flag's two values gets a graph, and so does each combination with other "
            "flags."
        ),
        lambda seen: seen.failure.actual in ("True", "False"),
    ),
    Record(
        "layer-constant",
        ("value",),
        [_TOGETHER, _OPEN_INTS, Remedy("Keep the value in a buffer.")],
        lambda seen: _is_of_a_layer(seen) and seen.is_int_on_module,
    ),
    Record(
        "layer-constant",
        ("value",),
        [_TOGETHER, Remedy("Use `{operand}` outside the compiled code, and pass in the result.")],
        _is_of_a_layer,
    ),
    Record(
        "counter",
        ("value",),
        [
            replace(_OPEN_INTS, text=f"An int on a module is compiled in. {_OPEN_INTS.text}"),
            Remedy("Keep it in a buffer (`register_buffer`)."),
        ],
        lambda seen: seen.is_int_on_module,
    ),
    Record(
        "value-range",
        ("value",),
        _says(
            "A branch or a slice here depends on how large it is, so each range gets a graph. "
            "Clamp it with `torch.sym_min` or `torch.sym_max`, and index with a `torch.arange` "
            "from there."
        ),
        lambda seen: not seen.failure.expected and re.search(r"[<>]", seen.failure.code),
    ),
    Record(
        "first-use",
        ("value",),
        _says(
            "It gets one graph for None and one for a value. If the first call sets it, set it "
            "beforehand."
        ),
        lambda seen: seen.failure.expected == "None" and not seen.repeated,
    ),
    Record(
        "learning-rate",
        ("value",),
        [
            Remedy(
                "Give the optimizer `lr=torch.tensor(1e-3)`: a scheduler then updates it in place.",
                rewrite="values.tensor_learning_rate",
            )
        ],
        lambda seen: re.search(r"\.param_groups\[\d+\]\['lr'\]$", seen.failure.source),
    ),
    Record(
        "string",
        ("value",),
        _says("Each string gets a graph. If there are many, use it outside the compiled function."),
        lambda seen: seen.failure.actual.startswith(("'", '"')),
    ),
    Record(
        "pinned-value",
        ("value",),
        _says(
            "This line needs it as a Python number, so each value gets a graph. Write the line "
            "with tensor arithmetic, and pass a tensor.",
            "Use the value outside the compiled function.",
        ),
        lambda seen: seen.failure.pinned and seen.repeated,
    ),
    Record(
        "value",
        ("value",),
        [Remedy("`--dynamic` leaves an int open from the first call on.", options=_DYNAMIC)],
        lambda seen: seen.is_int_argument and not (seen.repeated or seen.was_open),
    ),
    Record(
        "value",
        ("value",),
        _says(
            "If it keeps changing and is used only in arithmetic, pass it as a tensor.",
            "Use it outside the compiled function.",
        ),
    ),
    # All else.
    Record(
        "grad-mode",
        ("state",),
        _says(
            "Expected when training and evaluation share a function. Otherwise, call it under "
            "the same settings each time."
        ),
        lambda seen: seen.failure.source == "grad_mode",
    ),
    Record(
        "backend",
        ("state",),
        _says(
            "Each backend, mode and set of options gets a graph. If they are meant to be the same, "
            "call `torch.compile` once, and keep what it returns."
        ),
        lambda seen: seen.failure.source == "BACKEND_MATCH",
    ),
    Record(
        "setting",
        ("state",),
        _says("Call it under the same settings each time, if one graph should serve both."),
    ),
    Record(
        "new-class",
        ("type",),
        _says("Define the class once, and not anew for each call."),
        lambda seen: seen.failure.expected == seen.failure.actual != "",
    ),
    Record(
        "type",
        ("type",),
        [
            Remedy(
                "That graph is of another module. All that are compiled through the same function, "
                "as stock `torch.nn` modules are, share its limit. For more than a few, compile "
                "them together, or give each class a `forward` of your own."
            )
        ],
        _is_of_a_layer,
    ),
    Record("type", ("type",), _says("Pass a value of the same type in every call.")),
    Record(
        "inference-mode",
        ("device",),
        _says(
            "Make all inputs inside `inference_mode`, or all outside it.",
            "Use `torch.no_grad()`, whose tensors are like any others.",
        ),
        lambda seen: is_inference_change(seen.failure.expected, seen.failure.actual),
    ),
    Record(
        "device",
        ("device",),
        _says("Keep the tensor on one device, and of one kind: `resolve_conj()` a conjugated one."),
    ),
    Record(
        "frozen-set",
        ("requires-grad",),
        _says(
            "Each set of frozen parameters gets a graph. If there are many, leave all trainable "
            "and drop the gradients that you do not want, with `zero_grad()` before the step."
        ),
        lambda seen: seen.failure.group == "module",
    ),
    Record(
        "requires-grad",
        ("requires-grad",),
        _says("Pass tensors that agree in `requires_grad`, if one graph should serve both."),
    ),
    Record(
        "rank", ("rank",), _says("Give the tensor the same number of dimensions in every call.")
    ),
    Record(
        "stride",
        ("stride",),
        _says("Call `.contiguous()` on the tensor first, or keep one memory layout."),
    ),
    Record("dtype", ("dtype",), _says("Convert the tensor to one dtype before the call.")),
    Record(
        "identity",
        ("identity",),
        _says("Create the object once and reuse it, instead of making a new one for each call."),
    ),
    Record(
        "length",
        ("length",),
        _says(
            "Each length gets a graph. Stack the items into one tensor, or pad to a fixed length.",
            "Loop over them outside the compiled function.",
        ),
    ),
    Record(
        "keys",
        ("keys",),
        _says(
            "Each set of keys gets a graph. Give the dictionary the same keys, in the same order, "
            "in every call. If they are ids, pass `list({operand}.values())`."
        ),
    ),
    Record(
        "aliasing",
        ("aliasing",),
        _says("Pass distinct tensors in every call, or the same ones in every call."),
    ),
    Record(
        "hooks", ("hooks",), _says("Each set of hooks gets a graph, so add and remove them seldom.")
    ),
    Record("other-guard", (), _says("Keep what this guard checks the same between calls.")),
]
"""The first that fits decides, and the last fits all."""


def diagnose(seen: Seen) -> tuple[RecompileKind, list[Remedy]]:
    failure = seen.failure
    record = next(
        each
        for each in RECORDS
        if failure.cause in (each.changes or [failure.cause]) and each.when(seen)
    )
    named = failure.state or failure.operand
    name = named.name if named else re.sub(r"^len\((.*)\)$", r"\1", failure.source)
    texts = (each.text.replace("{operand}", name) for each in record.remedies)
    return record.kind, [replace(r, text=t) for r, t in zip(record.remedies, texts, strict=True)]

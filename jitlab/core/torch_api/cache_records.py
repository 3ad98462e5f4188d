"""What the records of torch's disk caches hold. Logs are read with this, so it imports no torch."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from jitlab.core.report.startup import CacheLookup, CacheName
from jitlab.core.torch_api.trace_records import Record

_INDUCTOR, _FUNCTORCH = "torch._inductor.config.", "torch._functorch.config."
CACHE_KEY_TAG = "torch.compiler.config.cache_key_tag"
AUTOGRAD_CACHE = f"{_FUNCTORCH}enable_autograd_cache"
SWITCHES = {
    "torch.compiler.config.force_disable_caches": False,
    f"{_INDUCTOR}fx_graph_cache": True,
    AUTOGRAD_CACHE: True,
}
"""The settings that switch a cache off, each with the value that leaves it on."""
_BYPASSES = {
    "FX graph cache is not enabled": ["fx_graph_cache"],
    "pre grad custom pass": ["pre_grad_custom_pass"],
    "post grad custom pass": ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"],
    "joint custom pass": ["joint_custom_pre_pass", "joint_custom_post_pass"],
    "_pre_fusion_custom_pass": ["_pre_fusion_custom_pass"],
    "_post_fusion_custom_pass": ["_post_fusion_custom_pass"],
    "_fuse_ddp_communication_pass": ["_fuse_ddp_communication_passes"],
    "freezing enabled": ["freezing"],
    "frozen constants": ["freezing"],
    "Runtime constant folding": ["aot_inductor.use_runtime_constant_folding"],
}
_SETTINGS_BEHIND = {
    **{words: [_INDUCTOR + name for name in names] for words, names in _BYPASSES.items()},
    "budget_runtime_estimator is": [f"{_FUNCTORCH}activation_memory_budget_runtime_estimator"],
    "budget_solver is": [f"{_FUNCTORCH}activation_memory_budget_solver"],
}
"""By the words in torch's reason for a bypass, the settings that it tests before it gives them."""
_OPERATION = re.compile(r"(?:(?:Function|Method) name|HigherOrderOperator): (\w+)")
_PRINTED_TARGET = re.compile(r"(?<= target) .*?\. \s*(?=\w+ module:)", re.DOTALL)
_CONTEXT_FN = "SAC context_fn"

_COMPONENT = re.compile(r"\[(\w+)\] (\w+)(?:\[(.*?)\])?: (.*)", re.DOTALL)
GRAPH_COMPONENT = "gm"
_FOLLOW_THE_GRAPH = (
    "example_inputs", "fx_kwargs", "inputs_to_check", "var_to_hint_override", "graph", "inputs",
)  # fmt: skip
OWN_KEY = "jitlab"
"""The keys that jitlab's backend gives to AOTAutograd's cache begin so."""
_KNOWN_OTHERWISE = ("listings", "weights", "ranges", "guards", "grad_enabled", "autocast")
"""What these parts of such a key hold is told in more detail by the graph and its guards."""
ALL_SETTINGS = "one of the compiler's settings"
VERSIONS = {
    "torch_version": "torch's source",
    "system_info": "the GPU's model, CUDA or Triton",
    "user_defined_triton_source": "the source of a Triton kernel",
    "generator": "jitlab's kernel generator",
    "compiler": "the C compiler",
    "processor": "the processor",
    "gpus": "the GPU's model",
    "python": "Python",
}
"""The parts of a key that are of the installation or the machine, and the words for each."""
_PUBLIC_NAMES = {
    "attention": "the choice of attention kernels",
    "einsum": "torch.backends.opt_einsum",
    "kernel_cache": "JITLAB_CACHE_DIR",
    "libraries": "the use of oneDNN or cuDNN",
    "linear": "TORCH_LINEAR_FLATTEN_3D",
    "options": "one of the backend's options",
    "settings": ALL_SETTINGS,
    "threads": "torch.get_num_threads()",
    "cache_key_tag": CACHE_KEY_TAG,
    "cpp_runtime_thread_count": "torch.get_num_threads()",
    "cuda_matmul_settings": "torch.backends.cuda.matmul",
    "default_dtype": "torch.get_default_dtype()",
    "deterministic_algorithms_settings": "torch.use_deterministic_algorithms",
    "precompile_enabled": f"{_FUNCTORCH}bundled_autograd_cache",
    "provenance_tracking_level": f"{_INDUCTOR}trace.provenance_tracking_level",
}
_ANNOUNCEMENT = re.compile(r"(fx_graph|autograd)_cache_(hit|miss|bypass)")
SWITCHED_OFF = "fx_graph_cache_disabled"
"""This event is all that torch logs when Inductor asks no cache."""


class Component(NamedTuple):
    """One part of a cache's key."""

    digest: str
    text: str


class LoggedLookup(NamedTuple):
    lookup: CacheLookup
    key: str = ""
    failed_guard: bool = False
    """The key has an entry, but that entry is for other values of the open sizes."""


def read_lookup(record: Record) -> tuple[LoggedLookup, dict[str, Component]]:
    """The lookup in a cache's record, and the parts of its key by name."""
    name, fields = record.fields["name"], json.loads(record.payload)
    cache = _cache_in(name)
    # A callable prints with its address, and a partial with its arguments.
    reason = " ".join(_PRINTED_TARGET.sub(". ", fields.get("cache_bypass_reason") or "").split())
    lookup = CacheLookup(cache, name.rpartition("_")[2], reason)
    failed_guard = fields.get("cache_status_detailed") == "guard_miss"
    key = fields.get("key") or ""
    lines = fields.get("components") or () if cache == "Inductor" or key.startswith(OWN_KEY) else ()
    return LoggedLookup(lookup, key, failed_guard), _components(lines)


def _components(lines: Iterable[str]) -> dict[str, Component]:
    """The graph and all that follows from it are joined under `GRAPH_COMPONENT`."""
    found: dict[str, Component] = {}
    for name, component in filter(None, map(_component, lines)):
        if name in found:
            component = Component(found[name].digest + component.digest, "")
        found[name] = component
    return found


def _component(line: str) -> tuple[str, Component] | None:
    return (_read_setting if len(line) < 200 else _read_component)(line)


def _read_component(line: str) -> tuple[str, Component] | None:
    if (found := _COMPONENT.match(line)) is None or found[2] in _KNOWN_OTHERWISE:
        return None
    digest, field, item, text = found.groups()
    if field in (GRAPH_COMPONENT, *_FOLLOW_THE_GRAPH):
        return GRAPH_COMPONENT, Component(digest, "")
    if field.startswith("inductor_config"):
        name = f"torch._{field.replace('_', '.', 1)}.{item}"
    elif field.endswith(("_pass", "communication_passes", "partitioner_fn")):
        name = _INDUCTOR + field
    else:
        name = _PUBLIC_NAMES.get(field, field)
    return name, Component(digest, text[:100])


_read_setting = functools.lru_cache(maxsize=2048)(_read_component)
"""Each key repeats the same 600 settings."""


def switched_off(metrics: dict[str, Any]) -> list[str]:
    """The `SWITCHES` that are off by the record that ends a compile. It knows no `options`."""
    found = []
    for name, on in SWITCHES.items():
        _, package, _, switch = name.split(".")
        logged = metrics.get(f"{package.lstrip('_')}_config") or ""
        found += [name] if f'"{switch}": {json.dumps(not on)}' in logged else []
    return found


def announced_cache(event: str) -> CacheName | None:
    """The cache whose record of a lookup must follow the event of that name, if any."""
    return _cache_in(event) if _ANNOUNCEMENT.fullmatch(event) else None


def _cache_in(name: str) -> CacheName:
    return "Inductor" if name.startswith("fx_graph") else "AOTAutograd"


def settings_behind(reason: str) -> list[str]:
    """The settings of which at least one has caused a bypass. There may be none."""
    return next((names for words, names in _SETTINGS_BEHIND.items() if words in reason), [])


def operation_behind(reason: str) -> str:
    """The last part of the name of the operation that has caused a bypass, if one has."""
    found = _OPERATION.search(reason)
    return found[1] if found else "tag_activation_checkpoint" if _CONTEXT_FN in reason else ""

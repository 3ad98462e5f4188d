"""`%%jit` in a real Jupyter kernel: loading, progress and interrupts."""

import os
import time

import pytest

manager = pytest.importorskip("jupyter_client.manager")


class Kernel:
    def __init__(self, **environment):
        self.manager, self.client = manager.start_new_kernel(env={**os.environ, **environment})

    def run(self, code, when=lambda message: False, then=None):
        """The messages that `code` causes. `then` is called once, at the first that fits `when`."""
        # By default a kernel drops a request that comes within a moment of an error.
        request, messages = self.client.execute(code, stop_on_error=False), []
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                return messages
            messages.append(message)
            if then and when(message):
                then, _ = None, then()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def text_of(message):
    content = message["content"]
    plain = content.get("data", {}).get("text/plain", "")
    return content.get("text") or "\n".join(content.get("traceback", ())) or plain


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel(CXX="/nonexistent/g++")
    yield kernel
    kernel.close()


def test_loading_imports_nothing_heavy(kernel):
    heavy = "[m for m in ('torch', 'plotly', 'anywidget', 'numpy') if m in sys.modules]"
    assert text_of(kernel.run(f"%load_ext jitlab\nimport sys\n{heavy}")[-1]) == "[]"


def test_an_interrupt_while_the_compiler_is_imported_leaves_it_usable(kernel):
    kernel.run("%load_ext jitlab\nimport torch")
    cell = "%%jit --backend eager\ndef f(x): return x + 1\nprint(f(torch.ones(1)).item())"

    def interrupt_soon():
        time.sleep(0.4)
        kernel.manager.interrupt_kernel()

    kernel.run(
        cell, when=lambda message: message["msg_type"] == "execute_input", then=interrupt_soon
    )
    assert "2.0\n" in map(text_of, kernel.run(cell))


def test_a_slow_compile_shows_its_phase_and_can_be_interrupted(kernel):
    kernel.run("""%load_ext jitlab
import time, torch
pauses = [60]
def slow(graph, inputs):
    time.sleep(pauses.pop() if pauses else 0)
    return graph""")
    cell = "%%jit --backend slow\ndef f(x): return x + 1\nprint(f(torch.ones(1)).item())"
    messages = kernel.run(
        cell,
        when=lambda message: text_of(message).startswith("Compiling `f`: backend, "),
        then=kernel.manager.interrupt_kernel,
    )
    assert [m["content"]["ename"] for m in messages if m["msg_type"] == "error"] == [
        "KeyboardInterrupt"
    ]
    assert [text_of(m) for m in messages if m["msg_type"] == "update_display_data"][-1] == ""
    assert "2.0\n" in map(text_of, kernel.run("print(f(torch.ones(1)).item())"))
    assert text_of(kernel.run("import jitlab; jitlab.report(f).findings")[-1]) == "[]"


def test_no_cxx_compiler_is_a_set_up_fault(kernel):
    kernel.run("%load_ext jitlab\nimport torch, jitlab")
    cell = "%%jit --quiet\ndef swish(x):\n    return x * x.sigmoid() + 0.137\nswish(torch.zeros(3))"
    error = kernel.run(cell)[-1]
    assert error["content"]["ename"] == "InductorError"
    shown = text_of(error)
    assert all(
        words in shown for words in ("no working C++ compiler", "g++", "aot_eager", "set-up")
    )
    assert len(shown.split("\n")) < 8
    traced = "[n.target for n in jitlab.report().graphs[0].stages['dynamo'].nodes[1:3]]"
    assert text_of(kernel.run(traced)[-1]) == "['sigmoid', 'mul']"


def test_a_cell_can_await_in_the_kernels_own_loop(kernel):
    kernel.run("%load_ext jitlab\nimport asyncio, torch, jitlab\nloop = asyncio.get_running_loop()")
    messages = kernel.run(
        "%%jit --backend eager --quiet\n"
        "def f(x): return x + 1\n"
        "ready = loop.create_future()\n"
        "loop.call_later(0.01, ready.set_result, torch.ones(1))\n"
        "f(await ready).item()"
    )
    assert text_of(messages[-1]) == "2.0"
    place = "g = jitlab.report().graphs[0]; g.location.line, g.location.cell == len(In) - 2"
    assert text_of(kernel.run(place)[-1]) == "(2, True)"
    failed = kernel.run("%%jit --quiet\ndef f(x): return x\nawait asyncio.sleep(0)\n1 / 0")[-1]
    assert failed["content"]["ename"] == "ZeroDivisionError"
    cell = "%%jit --fix --backend eager\ndef f(x): return x * x.item()\nf(await later)"
    kernel.run("later = asyncio.sleep(0, torch.ones(1))")
    assert "Repaired" in "".join(map(text_of, kernel.run(cell)))


def test_colab_is_told_which_manager_draws_the_widget(kernel):
    kernel.run("""%load_ext jitlab
import sys, types, torch, jitlab
colab = sys.modules["google.colab.output"] = types.ModuleType("google.colab.output")
colab.enable_custom_widget_manager = lambda: None
colab._widgets = types.SimpleNamespace(_installed_url="manager.js")""")
    try:
        cell = "%%jit --backend eager\ndef f(x): return x + 1\nf(torch.ones(1));"
        outputs = [kernel.run(each)[-1]["content"] for each in (cell, "jitlab.inspect(f)")]
    finally:
        kernel.run("del sys.modules['google.colab.output']")
    widget = "application/vnd.jupyter.widget-view+json"
    for output in outputs:
        assert {widget, "text/html"} <= output["data"].keys()
        assert output["metadata"][widget]["colab"]["custom_widget_manager"]["url"] == "manager.js"

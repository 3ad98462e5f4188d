"""In a real kernel: the progress bar, and the stop button."""

import pytest

manager = pytest.importorskip("jupyter_client.manager")

SETUP = """
%load_ext jitlab
import torch, jitlab
x = torch.ones(4)
f = jitlab.jit(lambda x: x.mul_(2), backend="aot_eager")
f(x.clone())
"""


@pytest.mark.slow
def test_a_benchmark_shows_progress_and_stops_cleanly():
    kernel, client = manager.start_new_kernel(startup_timeout=300)
    shown = []

    def see(message):
        data = message["content"].get("data", {})
        shown.append(data.get("text/plain", ""))
        if len([text for text in shown if text.startswith("Timing")]) == 12 and "stop" not in shown:
            shown.append("stop")
            kernel.interrupt_kernel()

    try:
        client.execute_interactive(SETUP, output_hook=see, timeout=300)
        reply = client.execute_interactive(
            "%jit_bench --budget 20 f(x)", output_hook=see, timeout=120, stop_on_error=False
        )
        client.execute_interactive("x.tolist()", output_hook=see, timeout=60)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["traceback"] == [
        "KeyboardInterrupt: The benchmark was stopped, and everything is as it was before."
    ]
    assert any("Interrupted: these are the rounds so far" in text for text in shown)
    assert "[1.0, 1.0, 1.0, 1.0]" in shown

import shutil
from pathlib import Path

from playwright.sync_api import expect

TOUR = Path(__file__).parents[2] / "notebooks" / "01_tour.ipynb"


def test_the_tour_runs_in_jupyterlab_and_shows_real_kernel_code(start_lab):
    lab = start_lab()
    lab.open(Path(shutil.copy(TOUR, lab.server.root)))
    cells = lab.cells()
    lab.run(*(index for index, cell in enumerate(cells) if cell["cell_type"] == "code"))

    first = next(index for index, cell in enumerate(cells) if cell["source"].startswith("%%jit"))
    inspector = lab.inspector(first)
    expect(inspector.locator(".live")).to_be_visible()
    inspector.locator(".chip[title*=_fused_]").first.click()
    code = inspector.get_by_role("listbox", name="Kernel code")
    expect(code).to_contain_text("at::vec::Vectorized<float>::loadu")
    expect(inspector.locator(".source [data-mark=related]").first).to_be_visible()

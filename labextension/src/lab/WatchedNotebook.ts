/** One open notebook: the reports in its outputs, its kernel, and the way to its cells. */

import { type Cell, isCodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IOutputModel } from "@jupyterlab/rendermime";
import type { ReadonlyPartialJSONObject } from "@lumino/coreutils";
import { signal } from "@preact/signals";
import { MIME_TYPE, type Traits } from "../report/output";
import { readSnapshot } from "../report/read";
import type { Location, Snapshot } from "../report/types";
import { KernelLink } from "./KernelLink";

const SETTLE_MS = 80;

export interface ReportOutput {
  /** Of the cell that shows it. */
  cellId: string;
  model: IOutputModel;
  snapshot: Snapshot;
}

export class WatchedNotebook {
  readonly reports = signal<ReportOutput[]>([]);
  readonly path = signal("");
  readonly link: KernelLink;
  /** Reading an output's data copies all of it, and every keystroke brings a scan. */
  private readonly snapshots = new WeakMap<IOutputModel, Snapshot | null>();
  private timer?: number;

  constructor(
    readonly panel: NotebookPanel,
    private readonly bringToFront: () => void,
  ) {
    const { context, sessionContext } = panel;
    this.path.value = context.path;
    context.pathChanged.connect((_, path) => (this.path.value = path), panel);
    this.link = new KernelLink(sessionContext, (widget, output) => this.store(widget, output));
    context.model.contentChanged.connect(() => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.scan(), SETTLE_MS);
    }, panel);
    context.ready.then(async () => {
      this.scan();
      await sessionContext.ready;
      await this.link.resume(this.reports.value.map(({ snapshot }) => snapshot.widget));
    });
  }

  outputOf(model: unknown): ReportOutput | undefined {
    this.scan();
    return this.reports.value.find((output) => output.model === model);
  }

  /** The cell of a location that `output` shows. `id` is that of the cell which ran the code. */
  cellAt(location: Location, id: string | null | undefined, output?: ReportOutput) {
    const cells = this.panel.content.widgets;
    const numbered = cells.filter(
      ({ model }) => isCodeCellModel(model) && model.executionCount === location.cell,
    );
    // A duplicate has the output and the number of its original, but an id of its own.
    const own = numbered.find(({ model }) => model.id === output?.cellId);
    // Outputs that were made without JupyterLab have no ids.
    return own ?? (id ? cells.find(({ model }) => model.id === id) : numbered[0]);
  }

  /** Bring `cell` to the front as the active one, with the cursor on `line`. */
  async goTo(cell: Cell | undefined, line = 1) {
    if (!cell) return;
    this.bringToFront();
    const notebook = this.panel.content;
    notebook.deselectAll();
    notebook.activeCellIndex = notebook.widgets.indexOf(cell);
    cell.inputHidden = false;
    // `scrollToCell` would take the focus whenever it ends. A later scroll rejects this one.
    await Promise.allSettled([notebook.scrollToItem(notebook.activeCellIndex)]);
    await cell.ready;
    const { editor } = cell;
    // A scroll may end long after, if the notebook was hidden, and the user may have moved on.
    if (!editor || notebook.activeCell !== cell) return;
    const index = Math.min(line, editor.lineCount) - 1;
    const position = { line: index, column: Math.max(0, editor.getLine(index)?.search(/\S/) ?? 0) };
    notebook.mode = "edit";
    editor.setCursorPosition(position);
    editor.focus();
    editor.revealPosition(position);
  }

  /** Add a code cell under the one that shows `output`. */
  insertCell(output: ReportOutput | undefined, source: string) {
    const notebook = this.panel.content;
    const above = notebook.widgets.findIndex((cell) => cell.model.id === output?.cellId);
    const index = (above < 0 ? notebook.activeCellIndex : above) + 1;
    notebook.model?.sharedModel.insertCell(index, { cell_type: "code", source });
    return this.goTo(notebook.widgets[index]);
  }

  scan() {
    if (this.panel.isDisposed) return;
    const found: ReportOutput[] = [];
    for (const cell of this.panel.context.model.cells) {
      if (!isCodeCellModel(cell)) continue;
      for (let index = 0; index < cell.outputs.length; index++) {
        const model = cell.outputs.get(index);
        const snapshot = this.snapshotOf(model);
        if (snapshot) found.push({ cellId: cell.id, model, snapshot });
      }
    }
    this.reports.value = found;
  }

  private snapshotOf(model: IOutputModel): Snapshot | null {
    if (!this.snapshots.has(model)) {
      const json = model.data[MIME_TYPE];
      this.snapshots.set(model, json ? readSnapshot(json) : null);
    }
    return this.snapshots.get(model) ?? null;
  }

  /** Write an update into the outputs that show it, so that saving the notebook keeps it. */
  private store(widget: string, output: Traits["output"]) {
    this.scan();
    for (const { model, snapshot } of this.reports.value) {
      if (snapshot.widget !== widget) continue;
      if (JSON.stringify(readSnapshot(output[MIME_TYPE])) === JSON.stringify(snapshot)) continue;
      this.snapshots.delete(model);
      model.setData({ data: { ...model.data, ...output } as ReadonlyPartialJSONObject });
    }
    this.scan();
  }
}

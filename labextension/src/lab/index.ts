/** The JupyterLab and Notebook 7 extension. */

import {
  ILabShell,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette, MainAreaWidget } from "@jupyterlab/apputils";
import { IDocumentManager } from "@jupyterlab/docmanager";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { effect, signal } from "@preact/signals";
import { MIME_TYPE } from "../report/output";
import type { Snapshot } from "../report/types";
import { InspectorWidget } from "./InspectorWidget";
import { markFindings } from "./markers";
import { openSavedReports } from "./savedReports";
import { icon, sidePanel } from "./sidePanel";
import styles from "./style.css?inline";
import { WatchedNotebook } from "./WatchedNotebook";

/** Lower ranks win, and ipywidgets' renderer has -10. */
const RENDERER_RANK = -20;
const JIT_LINE = /^\s*%%jit(?:[ \t].*)?(?:\n|$)/;

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  documents: IDocumentManager,
  palette: ICommandPalette | null,
  labShell: ILabShell | null,
) {
  document.head.append(Object.assign(document.createElement("style"), { textContent: styles }));
  const notebooks = new WeakMap<NotebookPanel, WatchedNotebook>();
  const active = signal<WatchedNotebook | undefined>(undefined);

  /** The tab follows its cell through re-runs. */
  const openInTab = (notebook: WatchedNotebook, snapshot: Snapshot) => {
    notebook.scan();
    const shown = notebook.reports.value.find((each) => each.snapshot.widget === snapshot.widget);
    const content = new InspectorWidget({ notebook, activate: () => reveal(notebook) });
    const tab = new MainAreaWidget({ content });
    const stop = effect(() => {
      const inCell = notebook.reports.value.filter(({ cellId }) => cellId === shown?.cellId);
      const latest = inCell.find((each) => each.snapshot.title === snapshot.title) ?? inCell[0];
      content.snapshot.value = latest?.snapshot ?? content.snapshot.peek() ?? snapshot;
    });
    Object.assign(content.title, {
      label: snapshot.title,
      caption: `jitlab: ${snapshot.title}`,
      icon,
    });
    tab.disposed.connect(stop);
    notebook.panel.disposed.connect(() => tab.dispose(), tab);
    // Notebook 7's main area holds one widget, the notebook.
    app.shell.add(tab, labShell ? "main" : "right");
    app.shell.activateById(tab.id);
  };
  const reveal = ({ panel }: WatchedNotebook) => app.shell.activateById(panel.id);

  app.docRegistry.addWidgetExtension("Notebook", {
    createNew(panel: NotebookPanel) {
      const notebook = new WatchedNotebook(panel);
      notebooks.set(panel, notebook);
      const createRenderer = () =>
        new InspectorWidget({
          notebook,
          activate: () => reveal(notebook),
          openInTab: (snapshot) => openInTab(notebook, snapshot),
        });
      // Safe in a notebook that is not trusted: the view runs nothing that a report holds.
      const factory = { safe: true, mimeTypes: [MIME_TYPE], createRenderer };
      panel.content.rendermime.addFactory(factory, RENDERER_RANK);
      panel.disposed.connect(markFindings(notebook));
    },
  });
  tracker.currentChanged.connect((_, panel) => {
    active.value = panel ? notebooks.get(panel) : undefined;
  });

  /** That of the active cell, or else the nearest above it. */
  const nearestReport = () => {
    const { widgets = [], activeCellIndex = 0 } = active.value?.panel.content ?? {};
    const above = new Set(widgets.slice(0, activeCellIndex + 1).map((cell) => cell.model.id));
    const reports = active.value?.reports.value ?? [];
    return reports.findLast(({ cellId }) => above.has(cellId)) ?? reports[0];
  };
  const commands = {
    "jitlab:toggle-jit": {
      label: "Toggle %%jit on the Cell",
      isEnabled: () => tracker.activeCell?.model.type === "code",
      execute() {
        const cell = tracker.activeCell?.model.sharedModel;
        if (cell?.cell_type !== "code") return;
        const line = JIT_LINE.exec(cell.getSource())?.[0];
        cell.updateSource(0, line?.length ?? 0, line ? "" : "%%jit\n");
      },
    },
    "jitlab:open-inspector": {
      label: "Open the Inspector in Its Own Tab",
      isEnabled: () => nearestReport() !== undefined,
      execute() {
        active.value?.scan();
        const report = nearestReport();
        if (active.value && report) openInTab(active.value, report.snapshot);
      },
    },
  };
  for (const [command, options] of Object.entries(commands)) {
    app.commands.addCommand(command, options);
    palette?.addItem({ command, category: "jitlab" });
  }
  app.shell.add(sidePanel(active), "right", { rank: 500 });
  openSavedReports(documents);
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "jitlab:plugin",
  description: "Draws jitlab's inspector, and marks its findings in the editor.",
  autoStart: true,
  requires: [INotebookTracker, IDocumentManager],
  optional: [ICommandPalette, ILabShell],
  activate,
};

export default plugin;

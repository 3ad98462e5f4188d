import type { IRenderMime } from "@jupyterlab/rendermime-interfaces";
import { Widget } from "@lumino/widgets";
import { effect, signal } from "@preact/signals";
import { MIME_TYPE } from "../report/output";
import { readSnapshot } from "../report/read";
import type { Snapshot } from "../report/types";
import type { Host } from "../view/store";
import { CellApplier } from "./CellApplier";
import { reread } from "./reread";
import type { ReportOutput, WatchedNotebook } from "./WatchedNotebook";

interface Options {
  notebook: WatchedNotebook;
  /** Absent in an inspector that already has a tab of its own. */
  openInTab?(output: ReportOutput): void;
}

/** The view as a cell's output or as a tab. It is live for as long as its widget is in the kernel. */
export class InspectorWidget extends Widget implements IRenderMime.IRenderer {
  readonly snapshot = signal<Snapshot | null>(null);
  /** The output that it shows. Only this tells a duplicated cell's from the original's. */
  model?: IRenderMime.IMimeModel;
  private readonly drawn: Promise<void>;

  constructor(options: Options) {
    super();
    this.addClass("jitlab-view");
    this.drawn = this.mount(options);
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    this.snapshot.value = readSnapshot(model.data[MIME_TYPE]);
    return this.drawn;
  }

  private async mount({ notebook, openInTab }: Options) {
    const { View } = await import("../view");
    if (this.isDisposed) return;
    const shown = () => this.snapshot.value as Snapshot;
    const output = () => notebook.outputOf(this.model);
    const applier = new CellApplier(notebook, output, shown);
    const host: Host = {
      reread,
      measure: (request, onProgress) => notebook.link.ask(shown().widget, request, onProgress),
      goTo: (location, cellId) => {
        const cell = notebook.cellAt(location, cellId, output());
        notebook.goTo(cell, location.line);
        return cell !== undefined;
      },
      applier,
      insertCell: (text) => notebook.insertCell(output(), text),
      openInTab:
        openInTab &&
        (() => {
          const own = output();
          if (own) openInTab(own);
        }),
    };
    const view = new View(this.node, host, !openInTab);
    const stop = effect(() => {
      const stored = this.snapshot.value;
      if (!stored) return;
      const traits = notebook.link.widgets.value.get(stored.widget);
      view.store.live.value = traits?.live ?? false;
      view.showSnapshot(
        traits?.output?.[MIME_TYPE] ?? stored,
        traits?.overflow ?? "",
        traits?.whole,
      );
    });
    this.disposed.connect(() => {
      stop();
      applier.dispose();
      view.dispose();
    });
  }
}

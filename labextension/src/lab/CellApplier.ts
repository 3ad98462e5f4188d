/** Apply and Undo. The cells are edited here, and `jitlab/widgets/apply/` does the kernel's part. */

import { type ICodeCellModel, isCodeCellModel } from "@jupyterlab/cells";
import { signal } from "@preact/signals";
import type { Request } from "../report/output";
import type { EditedFile, Snapshot } from "../report/types";
import type { Applier } from "../view/store";
import type { ReportOutput, WatchedNotebook } from "./WatchedNotebook";

/** An edit of a cell's text. */
interface Step {
  model: ICodeCellModel;
  edit: EditedFile;
  /** The edits that it was merged from. Objects that are older than the text have their code. */
  earlier: EditedFile[];
}

class Refusal extends Error {}

const isSame = (first: string, second: string) => first.trim() === second.trim();
const textOf = (model: ICodeCellModel) => model.sharedModel.getSource();
const reversed = (edit: EditedFile) => ({ ...edit, before: edit.after, after: edit.before });
const namesOf = (steps: Step[]) => steps.map(({ edit }) => `In[${edit.cell}]`).join(" and ");

export class CellApplier implements Applier {
  readonly state = signal({ plan: "", isApplied: false, said: "" });
  private applied: Step[] = [];
  private queue = Promise.resolve();

  constructor(
    private readonly notebook: WatchedNotebook,
    private readonly output: () => ReportOutput | undefined,
    private readonly snapshot: () => Snapshot,
  ) {
    notebook.panel.context.model.contentChanged.connect(this.followEditor, this);
  }

  dispose() {
    this.notebook.panel.context.model.contentChanged.disconnect(this.followEditor, this);
  }

  apply(plan: string, edits: EditedFile[]) {
    this.inTurn(plan, async () => {
      // The plans of one repair start from the same text. A later repair builds on what is there.
      const isRival = this.applied.some(({ edit, earlier }) =>
        edits.some(({ before }) => isSame(before, (earlier[0] ?? edit).before)),
      );
      if (this.state.value.plan === plan && this.state.value.isApplied) return;
      if (isRival) await this.takeOut();
      const steps = await this.fit(edits.map((edit) => this.stepOf(edit)));
      this.applied = [];
      this.write(steps);
      this.applied = steps;
      await this.load(steps, { plan, isApplied: true, said: `Applied to ${namesOf(steps)}.` });
    });
  }

  undo() {
    this.inTurn(this.state.value.plan, () => this.takeOut());
  }

  /** An undo in a cell's own editor counts as Undo. */
  private followEditor() {
    if (this.applied.some(({ model, edit }) => isSame(textOf(model), edit.before))) this.undo();
  }

  private inTurn(plan: string, work: () => Promise<void>) {
    this.queue = this.queue.then(work).catch((error) => {
      if (!(error instanceof Refusal)) console.error(error);
      const { plan: last, isApplied } = this.state.value;
      this.state.value = { plan: isApplied ? last : plan, isApplied, said: error.message };
    });
  }

  private async takeOut() {
    if (!this.applied.length) return;
    const steps = await this.fit(
      this.applied.map(({ model, edit, earlier }) => ({
        model,
        edit: reversed(edit),
        earlier: earlier.map(reversed),
      })),
    );
    this.applied = [];
    this.write(steps);
    const { plan } = this.state.value;
    await this.load(steps, { plan, isApplied: false, said: `Undone in ${namesOf(steps)}.` });
  }

  private stepOf(edit: EditedFile): Step {
    const { file, cell, cell_id, before } = edit;
    const model =
      this.notebook.cellAt({ file, line: 1, cell, function: "" }, cell_id, this.output())?.model ??
      // A cell that ran before jitlab was loaded has no id, and a new number once it runs again.
      [...this.notebook.panel.context.model.cells].find((each) =>
        isSame(each.sharedModel.getSource(), before),
      );
    if (!model || !isCodeCellModel(model)) {
      throw new Refusal(
        `In[${cell}] is not in this notebook any more. Run the cells that define and make your ` +
          "model, and try a fix again.",
      );
    }
    return { model, edit, earlier: [] };
  }

  /** The steps as edits of the text that their cells have now. */
  private async fit(steps: Step[]): Promise<Step[]> {
    const fitted: Step[] = [];
    for (const { model, edit: given, earlier } of steps) {
      const edit = { ...given, cell: model.executionCount ?? given.cell };
      const [present, name] = [textOf(model), `In[${edit.cell}]`];
      if (model.isDisposed) throw new Refusal(`${name} is not in this notebook any more.`);
      if (model.getMetadata("editable") === false) throw new Refusal(`${name} is read-only.`);
      if (isSame(present, edit.before) || isSame(present, edit.after)) {
        fitted.push({ model, edit, earlier });
      } else if (this.hasKernel()) {
        const { text, error } = await this.ask({ merge: edit, present });
        if (error) throw new Refusal(error);
        const merged = { ...edit, before: present, after: text };
        fitted.push({ model, edit: merged, earlier: [...earlier, edit] });
      } else {
        throw new Refusal(
          `${name} has changed since it ran. Run the notebook, and try a fix again.`,
        );
      }
    }
    for (const { model, edit } of fitted) {
      if ([edit.before, edit.after].some((text) => isSame(textOf(model), text))) continue;
      throw new Refusal(`In[${edit.cell}] was edited meanwhile. Press the button again.`);
    }
    return fitted;
  }

  /** Each cell gets its text as one step of its undo history. */
  private write(steps: Step[]) {
    for (const { model, edit } of steps) {
      if (isSame(textOf(model), edit.after)) continue;
      const { undoManager } = model.sharedModel as { undoManager?: { stopCapturing(): void } };
      // Otherwise an edit within half a second would join this step.
      undoManager?.stopCapturing();
      model.sharedModel.updateSource(0, textOf(model).length, edit.after.trimEnd());
      undoManager?.stopCapturing();
    }
  }

  private async load(steps: Step[], state: Applier["state"]["value"]) {
    const say = (more: string) => (this.state.value = { ...state, said: `${state.said} ${more}` });
    if (!this.hasKernel()) return void say("It takes effect when the notebook runs again.");
    say("Waiting for the kernel…");
    const load = steps.flatMap(({ edit, earlier }) =>
      [...earlier, edit].map((each) => ({ ...each, cell: edit.cell })),
    );
    const { text, error } = await this.ask({ load });
    say(error ? `The kernel did not take it, so run ${namesOf(steps)}. ${error}` : text);
  }

  private hasKernel() {
    return this.notebook.link.widgets.peek().has(this.snapshot().widget);
  }

  private ask(request: Request) {
    return this.notebook.link.ask(this.snapshot().widget, request);
  }
}

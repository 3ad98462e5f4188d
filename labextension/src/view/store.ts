/** One inspector's state. It refers to things by name, so a live update keeps all of it. */

import { batch, computed, type ReadonlySignal, type Signal, signal } from "@preact/signals";
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import {
  firstGraph,
  graphById,
  graphsByLine,
  hookByKey,
  hookKey,
  kernelKey,
  kernelsOf,
  lineKey,
} from "../report/lookup";
import type { MeasureRequest, OnProgress, Reply } from "../report/output";
import { bareContent, type Reread } from "../report/read";
import { Relatives, type Selection } from "../report/relatives";
import type { EditedFile, Evidence, Kernel, Location } from "../report/types";

export type Tab = Evidence["tab"];

/** Puts one plan of a repair into the notebook and its kernel, and takes it out again. */
export interface Applier {
  /** The plan that was last pressed, whether it is in place, and what came of the press. */
  readonly state: ReadonlySignal<{ plan: string; isApplied: boolean; said: string }>;
  apply(plan: string, edits: EditedFile[]): void;
  undo(): void;
}

/** What the page around an inspector can do for it. */
export interface Host {
  measure?(request: MeasureRequest, onProgress?: OnProgress): Promise<Reply>;
  /** Put the editor's cursor on a line of a cell. False if the notebook has no such cell. */
  goTo?(location: Location, cellId: string | null): boolean;
  applier?: Applier;
  insertCell?(text: string): void;
  openInTab?(): void;
  reread?: Reread;
}

export class Store {
  readonly content = signal(bareContent({}));
  /** Why the tabs cannot be drawn, if only a summary of the report is at hand. */
  readonly summaryOnly = signal("");
  readonly live = signal(false);
  readonly dark = signal(false);
  readonly tab = signal<Tab>("pipeline");
  readonly graphId = signal<string | null>(null);
  readonly selection = signal<Selection | null>(null);

  readonly report = computed(() => this.content.value.report);
  readonly graph = computed(
    () => graphById(this.report.value, this.graphId.value) ?? firstGraph(this.report.value),
  );
  readonly relatives = computed(() => new Relatives(this.report.value, this.selection.value));

  private readonly settings = new Map<string, Signal<unknown>>();

  constructor(readonly host: Host) {}

  /** A pane's own state, kept here so that it survives a change of tab. */
  setting<Value>(name: string, initial: Value): Signal<Value> {
    if (!this.settings.has(name)) this.settings.set(name, signal(initial));
    return this.settings.get(name) as Signal<Value>;
  }

  /** Select something, and turn to a graph that has it. */
  select(selection: Selection | null) {
    batch(() => {
      this.selection.value = selection;
      const holders = selection ? this.graphsWith(selection) : [];
      if (holders[0] && !holders.includes(this.graph.value?.id)) this.graphId.value = holders[0];
    });
  }

  selectLine({ file, line }: Pick<Location, "file" | "line">) {
    this.select({ kind: "line", file, line });
  }

  /** Many layers may share a kernel. It is shown at the node from which it was reached. */
  selectKernel(kernel: Kernel) {
    const last = this.selection.value;
    const from = last?.kind === "node" ? last : last?.kind === "kernel" ? last.from : undefined;
    this.select({ kind: "kernel", key: kernelKey(kernel), from });
  }

  showEvidence(evidence: Evidence | null, location: Location | null = null) {
    batch(() => {
      this.tab.value = evidence?.tab ?? "pipeline";
      if (location) this.selectLine(location);
      if (evidence?.graph) this.graphId.value = evidence.graph;
      if (evidence?.tab === "guards") this.showGuardList();
      const item = evidence?.item && this.find(evidence.tab, evidence.item);
      if (item) this.select(item);
    });
  }

  /** So that a guard can be seen, whatever the Guards tab was showing or filtering by. */
  showGuardList() {
    this.setting("guards.view", "guards").value = "guards";
    this.setting("guards.query", "").value = "";
  }

  private find(tab: Tab, name: string): Selection | undefined {
    const [report, graph] = [this.report.value, this.graph.value];
    if (tab === "hooks") {
      const named = report.hooks.filter((hook) => hook.name === name);
      const hook = named.find((each) => each.placement === "skipped") ?? named[0];
      return hook && { kind: "hook", key: hookKey(report, hook) };
    }
    if (!graph) return undefined;
    if (tab === "guards") {
      const guard = graph.guards.find((each) => each.source === name);
      return guard && { kind: "guard", graph: graph.id, source: name, code: guard.code };
    }
    if (tab === "backward") return { kind: "node", graph: graph.id, stage: "forward", name };
    const kernel = [...graph.kernels, ...kernelsOf(report)].find((each) => each.name === name);
    return kernel && { kind: "kernel", key: kernelKey(kernel) };
  }

  private graphsWith(selection: Selection): (string | null | undefined)[] {
    const report = this.report.value;
    switch (selection.kind) {
      case "line":
        return [...(graphsByLine(report).get(lineKey(selection)) ?? [])].map((graph) => graph.id);
      case "kernel":
        return [kernelsOf(report).find((kernel) => kernelKey(kernel) === selection.key)?.graph];
      case "hook":
        return [hookByKey(report, selection.key)?.graph];
      case "module":
        return [];
      default:
        return [selection.graph];
    }
  }
}

export const StoreContext = createContext<Store | null>(null);

export function useStore(): Store {
  return useContext(StoreContext) as Store;
}

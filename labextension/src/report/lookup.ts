/** Indexes into a report. Each is built once, on first use. */

import type {
  Graph,
  Guard,
  GuardFailure,
  Hook,
  Kernel,
  KernelName,
  Location,
  Node,
  Report,
  Saved,
  Stage,
} from "./types";

export function once<Key extends object, Value>(build: (key: Key) => Value): (key: Key) => Value {
  const built = new WeakMap<Key, Value>();
  return (key) => {
    if (!built.has(key)) built.set(key, build(key));
    return built.get(key) as Value;
  };
}

/** Between a stage's name and that of a subgraph in it. */
export const INSIDE = " › ";

/** A graph's stages by name, each followed by its subgraphs. */
export const stagesOf = once((graph: Graph) => {
  const found = new Map<string, Stage>();
  const add = (stages: Record<string, Stage>, prefix: string) => {
    for (const [name, stage] of Object.entries(stages)) {
      found.set(prefix + name, stage);
      add(stage.subgraphs, prefix + name + INSIDE);
    }
  };
  add(graph.stages, "");
  return found;
});

/** A graph of compiled autograd is no forward, and an export's traced graph is not Dynamo's. */
export function shownName(graph: Graph | undefined, stage: string): string {
  if (graph?.kind === "export") return stage.replace(/^dynamo/, "exported");
  return graph?.kind === "compiled-autograd" ? stage.replace("forward", "backward") : stage;
}

export const nodesOf = once((stage: Stage) => new Map(stage.nodes.map((n) => [n.name, n])));

export const usersOf = once((stage: Stage) => {
  const users = new Map<string, Node[]>(stage.nodes.map((node) => [node.name, []]));
  for (const node of stage.nodes) {
    for (const input of new Set(node.inputs)) users.get(input)?.push(node);
  }
  return users;
});

export const isInput = (node: Node) => node.op === "placeholder" || node.op === "get_attr";
export const isOperation = (node: Node) => !isInput(node) && node.op !== "output";

export const lineKey = ({ file, line }: Pick<Location, "file" | "line">) => `${line} ${file}`;

/** Reports from before hooks had ids go by a hook's place. */
export const hookKey = (report: Report, hook: Hook) => hook.id || `${report.hooks.indexOf(hook)}`;
export const hookByKey = (report: Report, key: string) =>
  report.hooks.find((hook, index) => (hook.id || `${index}`) === key);

export function kernelKey(kernel: Kernel | KernelName): string {
  const preview = "preview" in kernel ? kernel.preview : null;
  return `${kernel.graph} ${kernel.phase} ${kernel.name} ${preview}`;
}

/** The kernels that ran, then the previews. */
export const kernelsOf = once((report: Report) => [
  ...report.graphs.flatMap((graph) => graph.kernels),
  ...report.previews,
]);

export function graphById(report: Report, id: string | null): Graph | undefined {
  return report.graphs.find((graph) => graph.id === id);
}

/** The graph to open on: the user's own code, before any of compiled autograd. */
export const firstGraph = ({ graphs }: Report) =>
  graphs.find(({ kind }) => kind !== "compiled-autograd") ?? graphs[0];

/** The guard behind a failure, which may name a part of what is guarded: `x.shape[0]` of `x`. */
export function guardThatFailed({ guards }: Graph, { cause, source, code }: GuardFailure) {
  // Only a guard writes a local variable as `L['x']`, and it may join several checks.
  const checks = (guard: Guard) => guard.code.replace(/\bL\['(\w+)'\]/g, "$1").split(" and ");
  const sameCheck = code ? guards.find((guard) => checks(guard).includes(code)) : undefined;
  if (sameCheck) return sameCheck;
  if (cause === "aliasing") return guards.find(({ kind }) => kind === "NO_TENSOR_ALIASING");
  if (cause === "state") {
    const own = guards.filter(({ group }) => group === "torch");
    return own.find((guard) => code.startsWith(guard.kind) || guard.code.includes(source));
  }
  const whole = source.replace(/^(?:len|type)\((.*)\)$/, "$1");
  const holders = guards.filter(
    (guard) => guard.source === source || isWithin(whole, guard.source),
  );
  return holders.toSorted((a, b) => b.source.length - a.source.length)[0];
}

/** The graphs that each source line went into, by `lineKey`. */
export const graphsByLine = once((report: Report) => {
  const found = new Map<string, Set<Graph>>();
  for (const graph of report.graphs) {
    for (const stage of stagesOf(graph).values()) {
      for (const node of stage.nodes.filter(isOperation)) {
        for (const key of linesOf(node)) found.set(key, (found.get(key) ?? new Set()).add(graph));
      }
    }
  }
  return found;
});

export function linesOf(node: Node): string[] {
  return (node.location ? [node.location, ...node.stack] : node.stack).map(lineKey);
}

/** `net.blocks[0]` and `net.heads['a']`, as a user writes them, are "net.blocks.0" and "net.heads.a". */
export const dotted = (source: string) => source.replace(/\[['"]?(.*?)['"]?\]/g, ".$1");

export function isWithin(source: string, whole: string): boolean {
  return `${dotted(source)}.`.startsWith(`${dotted(whole)}.`);
}

/** The class of each module, by dotted path. */
export const modulesOf = once(
  (report: Report) => new Map(report.targets.flatMap((target) => Object.entries(target.modules))),
);

/** Seconds per call of each kernel, from the latest profile of its present code. */
export const kernelTimes = once((report: Report) => {
  const byKey = new Map(report.graphs.flatMap((g) => g.kernels).map((k) => [kernelKey(k), k]));
  const times = new Map<Kernel, number>();
  for (const row of report.profiles.flatMap((profile) => profile.rows)) {
    const kernel = byKey.get(kernelKey(row));
    if (kernel?.code === row.code) times.set(kernel, row.time_s);
  }
  return times;
});

/** The stage whose nodes are the origins of all others. `jitlab.aot` has no Dynamo stage. */
export const tracedNodes = ({ stages }: Graph) => (stages.dynamo ?? stages.forward)?.nodes ?? [];

/** For an input of the graph, in any stage, the expression that it is read from. */
export function sourceOf(graph: Graph, node: Node): string {
  const traced = graph.stages.dynamo && nodesOf(graph.stages.dynamo).get(node.origin ?? "");
  return isInput(node) && !(traced && isOperation(traced)) ? node.label : "";
}

/** The forward node that gave a saved tensor its value. */
export const makerOf = ({ stages }: Graph, { made_by, name }: Saved) =>
  stages.forward && nodesOf(stages.forward).get(made_by || name);

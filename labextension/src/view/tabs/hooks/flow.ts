/** The order in which modules and their hooks run, forward and backward. */

import {
  dotted,
  graphById,
  isOperation,
  isWithin,
  modulesOf,
  once,
  usersOf,
} from "../../../report/lookup";
import type { Hook, Report } from "../../../report/types";

/** Modules with no hook are steps of the flow only in a model that has at most this many. */
const SMALL_MODEL = 8;

export interface Module {
  path: string;
  name: string;
  type: string;
  depth: number;
  hooks: Hook[];
  children: Module[];
  /** Of hooks on it or on any module in it. */
  total: number;
  /** A graph has some of its work. */
  traced: boolean;
}

/** A hook, or a module doing its own work. */
export type Step = { hook: Hook } | { module: Module };

/** The module tree under a nameless root, which holds the hooks that belong to no one module. */
export const treeOf = once((report: Report): Module => {
  const blank = { name: "", type: "", depth: -1, total: 0, traced: false };
  const root: Module = { ...blank, path: "", hooks: [], children: [] };
  const byPath = new Map([["", root]]);
  const holder = (path: string): Module =>
    byPath.get(path) ?? holder(path.slice(0, Math.max(0, path.lastIndexOf("."))));
  for (const [path, type] of [...modulesOf(report)].sort(
    ([a], [b]) => a.split(".").length - b.split(".").length,
  )) {
    const parent = holder(path);
    const name = parent.path ? path.slice(parent.path.length + 1) : path;
    const total = report.hooks.filter((hook) => isWithin(hook.owner, path)).length;
    const module = {
      ...blank,
      path,
      name,
      type,
      depth: parent.depth + 1,
      total,
      hooks: [],
      children: [],
    };
    byPath.set(path, module);
    parent.children.push(module);
  }
  for (const hook of report.hooks) holder(dotted(hook.owner)).hooks.push(hook);

  // Modules are declared in any order. The graphs tell in which one they ran.
  const firstUse = new Map<Module, number>();
  for (const node of report.graphs.flatMap((graph) => graph.stages.dynamo?.nodes ?? [])) {
    const parts = node.op === "placeholder" ? [] : node.module.split(".");
    for (const depth of parts.keys()) {
      const module = holder(parts.slice(0, depth + 1).join("."));
      module.traced = true;
      if (!firstUse.has(module)) firstUse.set(module, firstUse.size);
    }
  }
  for (const { children } of byPath.values()) {
    const ran = children.filter((child) => firstUse.has(child));
    const inOrder = ran.toSorted((a, b) => (firstUse.get(a) ?? 0) - (firstUse.get(b) ?? 0));
    const slots = ran.map((child) => children.indexOf(child));
    for (const [index, slot] of slots.entries()) children[slot] = inOrder[index] as Module;
  }
  return root;
});

export function flatten(module: Module, isOpen: (module: Module) => boolean): Module[] {
  return module.children.flatMap((child) => [
    child,
    ...(isOpen(child) ? flatten(child, isOpen) : []),
  ]);
}

export function stepsOf(report: Report, phase: "forward" | "backward"): Step[] {
  const root = treeOf(report);
  const small = flatten(root, () => true).length <= SMALL_MODEL;
  const walk = (module: Module): Step[] => {
    const of = (...kinds: Hook["kind"][]) =>
      kinds
        .flatMap((kind) => module.hooks.filter((hook) => hook.kind === kind))
        .map((hook) => ({ hook }));
    const opens =
      module === root ||
      module.total > module.hooks.length ||
      (small && module.children.length > 0);
    const children = module.children.filter((child) => (small && child.traced) || child.total > 0);
    const inside = opens
      ? (phase === "forward" ? children : children.toReversed()).flatMap(walk)
      : [{ module }];
    if (phase === "forward") return [...of("forward-pre"), ...inside, ...of("forward")];
    return [...of("backward-pre"), ...inside, ...of("backward")];
  };
  const steps = walk(root);
  if (phase === "forward") return steps;
  // A compiled backward hands over all of its gradients at once, so eager tensor hooks come last.
  const onTensors = ["tensor", "post-accumulate"].flatMap((kind) =>
    report.hooks.filter((hook) => hook.kind === kind),
  );
  for (const hook of onTensors) {
    const next = moduleAfter(report, hook);
    const index = steps.findIndex(
      (step) => "module" in step && next && isWithin(next, step.module.path),
    );
    steps.splice(index < 0 ? steps.length : index, 0, { hook });
  }
  return steps;
}

/** The module whose backward receives the gradient that a traced tensor hook returns. */
function moduleAfter(report: Report, hook: Hook): string | undefined {
  const stage = graphById(report, hook.graph)?.stages[hook.stage];
  const users = stage && usersOf(stage).get(hook.nodes.at(-1) ?? "");
  return users?.find(isOperation)?.module;
}

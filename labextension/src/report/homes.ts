/** Where in the model each node belongs, which is what a diagram folds by. */

import { places, shortPath } from "./format";
import { isOperation, isWithin, nodesOf, once, stagesOf } from "./lookup";
import type { Graph, Kernel, Location, Node, Stage } from "./types";

const DECORATOR = /wrap|inner|decorat|^</;

export const isTorchFile = ({ file }: Location) => /[\\/]torch[\\/]/.test(file);

/** The helper that a module's `forward`, or the compiled function, called to make this node. */
function helperOf({ stack }: Node): { name: string; call?: Location } | undefined {
  const caller = Math.max(
    0,
    stack.findLastIndex((frame) => frame.function === "forward"),
  );
  const helper = stack
    .slice(caller + 1)
    .find((f) => !isTorchFile(f) && !DECORATOR.test(f.function));
  return helper?.function ? { name: helper.function, call: stack[caller] } : undefined;
}

/**
 * If `node` adds a gradient to a running sum, that gradient's node. Such sums belong to no module.
 * Folded together, they would tie every block of a residual network to one box.
 */
function addedGradient(node: Node, stage: Stage): Node | undefined {
  if (stage.phase !== "backward" || node.recomputed || node.target !== "aten.add.Tensor") return;
  const term = nodesOf(stage).get(node.inputs[1] ?? "");
  return term && isOperation(term) ? term : undefined;
}

/** A dotted path for each node: its module's, and then any helper call's, as in "net.mask()". */
export const homesOf = once((graph: Graph) => {
  const helpers = new Map<string | null, string>();
  const calls = new Map<string, number>();
  let previous = "";
  for (const node of graph.stages.dynamo?.nodes.filter(isOperation) ?? []) {
    const helper = helperOf(node);
    const path = helper ? `${node.module && `${node.module}.`}${helper.name}()` : "";
    const call = `${path} ${helper?.call?.line}`;
    if (call !== previous) calls.set(path, (calls.get(path) ?? 0) + 1);
    previous = call;
    if (helper)
      helpers.set(node.name, calls.get(path) === 1 ? path : `${path} #${calls.get(path)}`);
  }
  const homes = new Map<Node, string>();
  for (const stage of stagesOf(graph).values()) {
    for (const node of stage.nodes) {
      const term = addedGradient(node, stage);
      homes.set(node, (term && homes.get(term)) ?? helpers.get(node.origin) ?? node.module);
    }
  }
  return homes;
});

export function commonHome(paths: string[]): string {
  let common = paths[0] ?? "";
  while (common && !paths.every((path) => isWithin(path, common))) {
    common = common.slice(0, Math.max(0, common.lastIndexOf(".")));
  }
  return common;
}

/** Whether a traced node's code is all a library's. Its location is then only the user's call. */
export function isLibraryNode({ stages }: Graph, origin: string | null | undefined): boolean {
  const node = stages.dynamo && nodesOf(stages.dynamo).get(origin ?? "");
  return Boolean(node?.stack.length && node.stack.every((at) => at.file !== node.location?.file));
}

/** The user's own lines that a kernel computes, and for a library's code the last module. */
export function kernelSource(graph: Graph | undefined, kernel: Kernel): string {
  const traced = graph?.stages.dynamo && nodesOf(graph.stages.dynamo);
  const nodes = kernel.origins.flatMap((name) => traced?.get(name) ?? []).filter(isOperation);
  const inLibrary = nodes.filter(({ name }) => graph && isLibraryNode(graph, name));
  const modules = inLibrary.flatMap(({ module }) => module || []);
  if (!modules.length) return places(kernel.locations);
  const own = nodes.flatMap((node) => (inLibrary.includes(node) ? [] : (node.location ?? [])));
  const module = shortPath(modules.at(-1) as string) + (new Set(modules).size > 1 ? ", …" : "");
  return [places(own), module].filter(Boolean).join("; ");
}

/** From a stage's nodes to the boxes and arrows of a diagram, with closed modules as one box each. */

import { tensorType } from "../../report/format";
import { isInput, isWithin, once, usersOf } from "../../report/lookup";
import type { Node, Stage } from "../../report/types";

/** dagre takes about half a second for this many, and grows much faster than linearly. */
export const MOST_BOXES = 300;
/** A diagram opens as far unfolded as this many boxes allow. */
const COMFORTABLE_BOXES = 48;
/** An output node with more inputs is left out: its arrows would cross the whole diagram. */
const MOST_OUTPUT_ARROWS = 4;

export interface Box {
  id: string;
  /** The open module that it is drawn in; "" for none. */
  parent: string;
  nodes: Node[];
  /** Set if it stands for a closed module. */
  module?: string;
}

export interface Arrow {
  from: string;
  to: string;
  label: string;
}

export interface Folded {
  boxes: Box[];
  arrows: Arrow[];
  /** The open modules, each with the one around it. */
  frames: Map<string, string>;
}

function commonModule(paths: string[]): string {
  let common = paths[0] ?? "";
  while (common && !paths.every((path) => isWithin(path, common))) {
    common = common.slice(0, Math.max(0, common.lastIndexOf(".")));
  }
  return common;
}

/** The modules around each drawn node, outermost first, without those that would add nothing. */
export const nestingOf = once((stage: Stage) => {
  const users = usersOf(stage);
  const large = stage.nodes.length > COMFORTABLE_BOXES;
  const nesting = new Map<Node, string[]>();
  const sizes = new Map<string, number>();
  for (const node of stage.nodes) {
    if (node.op === "output" && node.inputs.length > MOST_OUTPUT_ARROWS) continue;
    const consumers = users.get(node.name)?.filter((user) => user.op !== "output") ?? [];
    if (large && isInput(node) && !consumers.length) continue;
    // A parameter or saved tensor belongs with the module that uses it.
    const adopted = isInput(node) && (large || node.label.includes("."));
    const module = adopted ? commonModule(consumers.map((user) => user.module)) : node.module;
    const parts = module ? module.split(".") : [];
    const paths = parts.map((_, depth) => parts.slice(0, depth + 1).join("."));
    nesting.set(node, paths);
    for (const path of paths) sizes.set(path, (sizes.get(path) ?? 0) + 1);
  }
  for (const [node, paths] of nesting) {
    const size = (depth: number) => sizes.get(paths[depth] ?? "") ?? 0;
    nesting.set(
      node,
      paths.filter((_, depth) => size(depth) > 1 && size(depth) > size(depth + 1)),
    );
  }
  return nesting;
});

function boxesOf(stage: Stage, open: ReadonlySet<string>) {
  const boxes = new Map<string, Box>();
  const boxByNode = new Map<string, Box>();
  const frames = new Map<string, string>();
  for (const [node, paths] of nestingOf(stage)) {
    const module = paths.find((path) => !open.has(path));
    const around = module ? paths.slice(0, paths.indexOf(module)) : paths;
    for (const [depth, path] of around.entries()) frames.set(path, around[depth - 1] ?? "");
    const id = module ? `module ${module}` : `node ${node.name}`;
    const box = boxes.get(id) ?? { id, parent: around.at(-1) ?? "", nodes: [], module };
    box.nodes.push(node);
    boxes.set(id, box);
    boxByNode.set(node.name, box);
  }
  return { boxes: [...boxes.values()], boxByNode, frames };
}

export function fold(stage: Stage, open: ReadonlySet<string>): Folded {
  const { boxes, boxByNode, frames } = boxesOf(stage, open);
  const arrows = new Map<string, Arrow>();
  for (const node of stage.nodes) {
    // A value's shape is written once, on the arrow to its first user.
    let label = tensorType(node);
    for (const user of usersOf(stage).get(node.name) ?? []) {
      const [from, to] = [boxByNode.get(node.name)?.id, boxByNode.get(user.name)?.id];
      if (!from || !to || from === to || arrows.has(`${from} ${to}`)) continue;
      arrows.set(`${from} ${to}`, { from, to, label });
      label = "";
    }
  }
  return { boxes, arrows: [...arrows.values()], frames };
}

/** The modules that are open at first: level after level, while the diagram stays easy to take in. */
export const openAtFirst = once((stage: Stage): ReadonlySet<string> => {
  let open = new Set<string>();
  for (;;) {
    const { boxes } = boxesOf(stage, open);
    const deeper = new Set([...open, ...boxes.flatMap((box) => box.module ?? [])]);
    const room = boxes.length < 6 ? 2 * COMFORTABLE_BOXES : COMFORTABLE_BOXES;
    if (deeper.size === open.size || boxesOf(stage, deeper).boxes.length > room) return open;
    open = deeper;
  }
});

/** `open` with `paths` added. Other modules are closed if that would be too much to draw. */
export function opening(stage: Stage, open: ReadonlySet<string>, paths: string[]) {
  const all = new Set([...open, ...paths]);
  if (boxesOf(stage, all).boxes.length <= MOST_BOXES) return all;
  return new Set([...all].filter((module) => paths.some((path) => isWithin(path, module))));
}

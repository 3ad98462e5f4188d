/** Runs dagre off the page's thread. */

import { Graph, layout } from "@dagrejs/dagre";
import type { Layout, LayoutRequest, Point, Rect } from "./layout";

/**
 * A module's parameters depend on nothing, so dagre would raise them beside the module before.
 * An unseen arrow from whatever feeds the module keeps modules stacked, and the diagram narrow.
 */
function anchorInputs(graph: Graph, boxes: LayoutRequest["boxes"]) {
  const around = (id: string): string[] => {
    const parent = graph.parent(id);
    return parent ? [parent, ...around(parent)] : [];
  };
  const inputs = new Set(boxes.flatMap(({ id }) => (graph.predecessors(id)?.length ? [] : id)));
  const arrows = graph.edges().filter(({ v }) => !inputs.has(v));
  for (const { id, parent } of boxes.filter((box) => box.parent && inputs.has(box.id))) {
    const downstream = new Set([id]);
    for (const each of downstream)
      for (const next of graph.successors(each) ?? []) downstream.add(next);
    const feed = arrows.find(
      ({ v, w }) => around(w).includes(parent) && !around(v).includes(parent) && !downstream.has(v),
    );
    if (feed) graph.setEdge(feed.v, id, { weight: 0.01 });
  }
}

function place({ boxes, frames, arrows }: LayoutRequest): Layout {
  const graph = new Graph({ compound: frames.length > 0 });

  graph.setGraph({ ranksep: 26, nodesep: 14, edgesep: 10, marginx: 16, marginy: 16 });
  for (const { id } of frames) graph.setNode(id, {});
  for (const { id, width, height } of boxes) graph.setNode(id, { width, height });
  for (const { id, parent } of [...frames, ...boxes]) if (parent) graph.setParent(id, parent);
  for (const { from, to, width } of arrows) {
    graph.setEdge(from, to, { width, height: width ? 14 : 4, labelpos: "c" });
  }
  anchorInputs(graph, boxes);
  layout(graph);

  const rects: Record<string, Rect> = {};
  for (const { id } of [...frames, ...boxes]) {
    const { x, y, width, height } = graph.node(id) as Rect;
    rects[id] = { x: x - width / 2, y: y - height / 2, width, height };
  }
  const paths = arrows.map(({ from, to }) => {
    const { points, x, y } = graph.edge(from, to) as Point & { points: Point[] };
    return { points, label: { x, y } };
  });
  const { width, height } = graph.graph() as Rect;
  return { width, height, rects, paths };
}

addEventListener("message", ({ data, ports: [reply] }: MessageEvent<LayoutRequest>) => {
  try {
    reply?.postMessage(place(data));
  } catch (error) {
    reply?.postMessage(String(error));
  }
});

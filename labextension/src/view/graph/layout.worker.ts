/** Runs dagre off the page's thread. */

import { Graph, layout } from "@dagrejs/dagre";
import type { Layout, LayoutRequest, Point, Rect } from "./layout";

function place({ boxes, frames, arrows }: LayoutRequest): Layout {
  const graph = new Graph({ compound: frames.length > 0 });

  graph.setGraph({ ranksep: 26, nodesep: 14, edgesep: 10, marginx: 16, marginy: 16 });
  for (const { id } of frames) graph.setNode(id, {});
  for (const { id, width, height } of boxes) graph.setNode(id, { width, height });
  for (const { id, parent } of [...frames, ...boxes]) if (parent) graph.setParent(id, parent);
  for (const { from, to, width } of arrows) {
    graph.setEdge(from, to, { width, height: width ? 14 : 4, labelpos: "c" });
  }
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

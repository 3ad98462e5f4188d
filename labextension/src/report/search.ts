/** What a query finds. It finds whatever can be read on screen, however a path is spelled. */

import { opName, tensorType } from "./format";
import { homesOf } from "./homes";
import { modulesOf } from "./lookup";
import type { Graph, Node, Report } from "./types";

/** The words for what a fused operator or a part of a model does, by how its name is spelled. */
const ALSO_KNOWN_AS: [RegExp, string][] = [
  [/attn|attention/i, "attn attention"],
  [/mlp|ffn|feed_?forward/i, "mlp ffn feedforward"],
  [/scaled_dot_product|flex_attention/, "sdpa softmax matmul"],
  [/cross_entropy/, "softmax"],
  [/\b(addmm|baddbmm|bmm|mm|linear)\b/, "matmul"],
];

/** `layers[7].attn` and `heads['a']` become "layers.7.attn" and "heads.a.", even if half typed. */
function folded(text: string): string {
  return text.toLowerCase().replace(/(\[['"]?|['"]?\]|\.)+/g, ".");
}

/** "layer 4" is the member of a list that is named so, or else of the outermost list on a path. */
function layerOf(path: string): string {
  const named = [...path.matchAll(/(?:layer|block)s?[._]?(\d+)/gi)];
  const numbers = named.length ? named.map(([, at]) => at) : /\.(\d+)\b/.exec(path)?.slice(1);
  return numbers?.map((at) => `#layer.${at}`).join(" ") ?? "";
}

/** A test of whether every word of `query` is in one of some fields. */
export function matcher(query: string): (...fields: (string | undefined)[]) => boolean {
  const words = folded(query).split(/\s+/).filter(Boolean);
  // An index is matched whole: "layers.1" is not the start of "layers.12".
  const patterns = words.map(
    (word) => new RegExp(word.replace(/\W/g, "\\$&") + (/\.\d+$/.test(word) ? "(?!\\d)" : "")),
  );
  return (...fields) => {
    const text = folded(`${fields.join(". ")}.`);
    return patterns.every((pattern) => pattern.test(text));
  };
}

/** The nodes that `query` finds, by their own words, their modules' classes, or their `tagOf`. */
export function findNodes(
  report: Report,
  graph: Graph,
  nodes: Node[],
  query: string,
  tagOf: (node: Node) => string | undefined,
): Node[] {
  if (!query.trim()) return [];
  const matches = matcher(query.replace(/\b(?:layer|block)s?\s+(\d+)\b/gi, "#layer.$1"));
  const [types, homes] = [modulesOf(report), homesOf(graph)];
  const asksForLayer = /\s\d/.test(query);
  return nodes.filter((node) => {
    const home = homes.get(node) ?? node.module;
    const parts = home.split(".");
    const classes = parts.map((_, depth) => types.get(parts.slice(0, depth + 1).join(".")));
    const own = [node.name, node.target, opName(node), node.label, tensorType(node), tagOf(node)];
    const spelled = `${node.target} ${home} ${classes.join(" ")}`;
    const others = ALSO_KNOWN_AS.flatMap(([pattern, words]) =>
      pattern.test(spelled) ? words : [],
    );
    return matches(...own, home, ...classes, ...others, asksForLayer ? layerOf(home) : "");
  });
}

import { expect, test } from "vitest";
import { layered, operation, reportOf } from "./examples";
import { findNodes, matcher } from "./search";
import type { Graph } from "./types";

const { report, graph } = layered(13);
const find = (query: string) =>
  findNodes(report, graph, graph.stages.forward?.nodes ?? [], query, ({ name }) =>
    name === "addmm_2" ? "saved" : undefined,
  ).map(({ name }) => name);

test.each([
  "layers[1].attn",
  "layers.1.attn",
  "net.layers[1]",
  "layers[1",
  "layers.1",
  "Attention layers[1]",
  "layer 1 attention",
  "Block 1 attn matmul",
  "  block   LAYERS[1] addmm ",
])("'%s' finds layer 1 alone", (query) => expect(find(query)).toEqual(["addmm_1"]));

test("a class, a tag and an operator are found", () => {
  expect(find("Block")).toHaveLength(13);
  expect(find("saved")).toEqual(["addmm_2"]);
  expect(find("aten.addmm.default")).toHaveLength(13);
});

test.each(["", " ", "Block relu", "layers[13]", "(", "\\", "a*"])("'%s' finds nothing", (query) =>
  expect(find(query)).toEqual([]),
);

test("a layer is found whatever its list is called, and a fused operator by what it does", () => {
  const nodes = [4, 14].flatMap((layer) => [
    operation(`_scaled_dot_product_flash_attention_${layer}`, "", `gpt.h.${layer}.attn`),
    operation(`gelu_${layer}`, "", `gpt.h.${layer}.mlp.4`),
  ]);
  const gpt = reportOf({ graphs: [{ id: "0/0", stages: { forward: { code: "", nodes } } }] });
  const only = gpt.graphs[0] as Graph;
  const found = (query: string) =>
    findNodes(gpt, only, only.stages.forward?.nodes ?? [], query, () => undefined).map(
      ({ module }) => module,
    );
  expect(found("layer 4 attention")).toEqual(["gpt.h.4.attn"]);
  expect(found("h[4].attn softmax")).toEqual(["gpt.h.4.attn"]);
  expect(found("block 4 ffn")).toEqual(["gpt.h.4.mlp.4"]);
});

test("keys and shapes are found as they are shown", () => {
  expect(matcher("heads['a'].fc")("net.heads.a.fc")).toBe(true);
  expect(matcher("heads.a.fc")(`net.heads["a"].fc`)).toBe(true);
  expect(matcher("f32[4, 8]")("f32[4, 8]")).toBe(true);
  expect(matcher("f32[4, 8]")("f32[4, 80]")).toBe(false);
});

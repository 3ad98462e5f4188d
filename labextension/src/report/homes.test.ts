import { expect, test } from "vitest";
import { operation, reportOf } from "./examples";
import { kernelSource } from "./homes";

test("a hook of the user's does not put a library's kernels on the line of the call", () => {
  const call = { file: "a.py", line: 9 };
  const hook = { file: "a.py", line: 2 };
  const layer = { file: "library.py", line: 70 };
  const nodes = [
    { ...operation("mm", "mm", "gpt.h.1.mlp"), location: call, stack: [layer] },
    { ...operation("mul", "mul", "gpt.h.1.mlp"), location: hook, stack: [layer, hook] },
  ];
  const kernels = [
    { origins: ["mm"], locations: [call] },
    { origins: ["mul"], locations: [hook] },
    { origins: ["mm", "mul"], locations: [hook, call] },
  ];
  const [graph] = reportOf({
    graphs: [{ id: "0/0", stages: { dynamo: { nodes } }, kernels }],
  }).graphs;
  expect(graph?.kernels.map((kernel) => kernelSource(graph, kernel))).toEqual([
    "h[1].mlp",
    "a.py:2",
    "a.py:2; h[1].mlp",
  ]);
});

import { expect, test } from "vitest";
import { reportOf } from "../../report/examples";
import { listingsOf } from "./listings";

test("a cell that ran under two file names is listed once", () => {
  const sources = {
    first: { cell: 1, lines: { 1: "x = 1" } },
    statement: { cell: 2, lines: { 1: "%jit_profile f(x)" } },
    second: { cell: 2, lines: { 1: "%jit_profile f(x)" } },
  };
  const [own] = listingsOf(reportOf({ sources }));
  expect(own?.name).toBe("In[1], In[2]");
  expect(own?.rows.map(({ text }) => text)).toEqual([
    "In[1]",
    "x = 1",
    "In[2]",
    "%jit_profile f(x)",
  ]);
  expect([...(own?.indexes.values() ?? [])]).toEqual([1, 3, 3]);
});

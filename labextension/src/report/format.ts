/** Values as people read them. A browser test holds the units to `jitlab/widgets/units.py`. */

import type { Graph, Kernel, Location, Node } from "./types";

function scaled(value: number, step: number, units: string[]): string {
  const index = units.findIndex((_, power) => value < step * 1000 ** power * 999.5);
  const power = index < 0 ? units.length - 1 : index;
  // The nudge rounds a half up, in Python as here.
  const size = (value / step / 1000 ** power) * (1 + 1e-12);
  const whole = Math.round(size).toLocaleString("en");
  return `${size >= 999.5 ? whole : Number(size.toPrecision(3))}${units[power]}`;
}

export const seconds = (value: number) => scaled(value, 1e-9, [" ns", " µs", " ms", " s"]);
export const bytes = (value: number) => scaled(value, 1, [" B", " kB", " MB", " GB", " TB"]);
export const amount = (value: number) => scaled(value, 1, ["", " k", " M", " G", " T"]);

export function count(number: number, noun: string): string {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function fileName(file: string, cell: number | null): string {
  return cell === null ? (file.split(/[\\/]/).pop() ?? file) : `In[${cell}]`;
}

export function place({ file, cell, line }: Location): string {
  return `${fileName(file, cell)}${cell === null ? ":" : " line "}${line}`;
}

/** Lines, with each cell or file named once: "In[2] line 3, 4; model.py:10". */
export function places(locations: Location[]): string {
  const sorted = locations.toSorted((a, b) => a.line - b.line);
  return [...Map.groupBy(sorted, ({ file }) => file).values()]
    .map((own) =>
      [place(own[0] as Location), ...[...new Set(own.map(({ line }) => line))].slice(1)].join(", "),
    )
    .join("; ");
}

/** The sizes at which a graph's bytes and operations are counted, if it leaves any open. */
export function exampleSizes({ symbols }: Graph): string {
  const known = symbols.filter(({ example }) => example !== null);
  return known.map(({ source, example }) => `${source} = ${example}`).join(", ");
}

/** As torch prints it: "f32[8, 64]". */
export function tensorType({ dtype, shape }: Pick<Node, "dtype" | "shape">): string {
  const short = (dtype ?? "")
    .replace("torch.", "")
    .replace(/^(bf|f|u|i|c)(?:loat|int|nt|omplex)(?=\d)/, "$1");
  return shape ? `${short}[${shape.join(", ")}]` : short;
}

/** The shortest name that says what a node is: "mm" for `aten.mm.default`, "x" for an input. */
export function opName(node: Node): string {
  if (node.op === "placeholder" || node.op === "get_attr") return node.label || node.name;
  if (node.op === "output") return "output";
  const operator = /(?:^|\.)(?:aten|prims)\.(\w+)/.exec(node.target);
  return operator?.[1] ?? node.target.replace(/\.default$/, "").replace(/^.*\./, "");
}

/** The user's variable that an operation's value is stored in, if there is one. */
export const variableOf = ({ label }: Node) => (/^\w+$/.test(label) ? label : "");

/** A dotted path from its part `depth` on. An index keeps its list's name: "blocks[0].fc". */
export function pathFrom(path: string, depth: number): string {
  const parts = path.split(".").map((part) => (/^\d+$/.test(part) ? `[${part}]` : `.${part}`));
  const from = parts.findLastIndex((part, index) => index <= depth && part.startsWith("."));
  return parts.slice(Math.max(0, from)).join("").replace(/^\./, "");
}

/** A module's path as Python spells it: "net.blocks[0].fc". It is shown in no other way. */
export const spelled = (path: string) => pathFrom(path, 0);

/** The end of a module's path: from its first index, since that is what tells blocks apart. */
export function shortPath(path: string): string {
  const parts = path.split(".");
  const index = parts.findIndex((part) => /^\d+$/.test(part));
  return pathFrom(path, index < 0 ? parts.length - 1 : index);
}

export function shortName(kernel: Kernel): string {
  return kernel.name.replace(/^(\w+?_fused_+|extern_kernels\.|torch\.ops\.)(?=\D)/, "");
}

export const STATUS = {
  waiting: "waiting for a call",
  compiled: "compiled",
  inlined: "inlined into another target",
  "not-compiled": "not compiled",
};

export function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}

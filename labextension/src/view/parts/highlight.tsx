import type { ComponentChildren } from "preact";
import c from "refractor/c";
import { refractor } from "refractor/core";
import cpp from "refractor/cpp";
import python from "refractor/python";

export type Language = "python" | "c" | "cpp" | "assembly" | "plain";

for (const grammar of [c, cpp, python]) refractor.register(grammar);

/** Enough for PTX, MLIR and CPython's bytecode. */
refractor.languages.assembly = {
  comment: /\/\/.*/,
  string: /"[^"]*"/,
  builtin: /[%#$][\w.]+/,
  keyword: /(?<=^\s*|= )\.?[a-z_][\w.:]*|\b[A-Z_]{4,}\b/m,
  number: /\b\d[\w.]*/,
};

/** Longer texts are coloured a line at a time, as they come into view. */
const COLOURED_WHOLE = 40_000;
const LONGEST_COLOURED_LINE = 2_000;

type Token = ReturnType<typeof refractor.highlight>["children"][number];

function colour(text: string, language: Language): ComponentChildren[][] {
  const lines: ComponentChildren[][] = [[]];
  const add = (token: Token, kind?: string) => {
    if (token.type === "element") {
      const [, own] = token.properties.className as string[];
      for (const child of token.children) add(child, own);
    } else if (token.type === "text") {
      token.value.split("\n").forEach((piece, index) => {
        if (index) lines.push([]);
        lines.at(-1)?.push(kind ? <span class={`token-${kind}`}>{piece}</span> : piece);
      });
    }
  };
  for (const token of refractor.highlight(text, language).children) add(token);
  return lines;
}

/** A function from a line's index to its coloured form. */
export function highlighter(lines: string[], language: Language) {
  const text = lines.join("\n");
  let coloured: ComponentChildren[][] | undefined;
  return (index: number): ComponentChildren => {
    if (text.length <= COLOURED_WHOLE) {
      coloured ??= colour(text, language);
      return coloured[index];
    }
    const line = lines[index] ?? "";
    coloured ??= [];
    coloured[index] ??=
      line.length > LONGEST_COLOURED_LINE ? [line] : colour(line, language).flat();
    return coloured[index];
  };
}

/** The CSS width of the longest line, after a gutter. */
export function widthOf(lines: string[], gutter: number): string {
  return `${lines.reduce((most, line) => Math.max(most, line.length), 0) + gutter}ch`;
}

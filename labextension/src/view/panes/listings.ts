/** A report's source as rows to draw: one listing of the user's own code, and one per library file. */

import type { ComponentChildren } from "preact";
import { fileName } from "../../report/format";
import { graphsByLine, lineKey, once } from "../../report/lookup";
import type { Report, Source } from "../../report/types";
import { highlighter, widthOf } from "../parts/highlight";

export interface Line {
  file: string;
  line: number;
  key: string;
  /** Its keys under each name of its file. A measuring magic's statement has a second one. */
  keys: string[];
  text: string;
  coloured(): ComponentChildren;
}

/** A file's name, or, with no text, the lines left out between two functions. */
export interface Divider {
  key?: undefined;
  file: string;
  text: string;
}

export interface Listing {
  /** A library's file; "" for the user's own code. */
  id: string;
  name: string;
  rows: (Line | Divider)[];
  /** The index of each line's row, by `lineKey`. */
  indexes: Map<string, number>;
  /** How many of its lines went into a graph. */
  traced: number;
  digits: string;
  width: string;
}

function listing(report: Report, id: string, sources: [string, Source][]): Listing {
  const rows: Listing["rows"] = [];
  const indexes = new Map<string, number>();
  const byText = new Map<string, Line>();
  let last = 10;
  for (const [file, { cell, lines }] of sources) {
    let heading = sources.length > 1;
    const [numbers, texts] = [Object.keys(lines).map(Number), Object.values(lines)];
    const coloured = highlighter(texts, "python");
    for (const [index, line] of numbers.entries()) {
      const [key, text] = [lineKey({ file, line }), texts[index] ?? ""];
      const typed = `${cell ?? file}:${line}:${text}`;
      const drawn = byText.get(typed);
      if (drawn) {
        indexes.set(key, indexes.get(drawn.key) as number);
        drawn.keys.push(key);
        if (graphsByLine(report).has(key)) Object.assign(drawn, { file, key });
        continue;
      }
      if (heading) rows.push({ file, text: fileName(file, cell) });
      else if (index && numbers[index - 1] !== line - 1) rows.push({ file, text: "" });
      heading = false;
      const row = { file, line, key, keys: [key], text, coloured: () => coloured(index) };
      indexes.set(key, rows.push(row) - 1);
      byText.set(typed, row);
      last = Math.max(last, line);
    }
  }
  return {
    id,
    name: [...new Set(sources.map(([file, { cell }]) => fileName(file, cell)))].join(", "),
    rows,
    indexes,
    traced: [...indexes.keys()].filter((key) => graphsByLine(report).has(key)).length,
    digits: `${String(last).length}ch`,
    width: widthOf(
      rows.map((row) => row.text),
      12,
    ),
  };
}

/** The user's own comes first, then libraries by how much of them was traced. */
export const listingsOf = once((report: Report) => {
  const sources = Object.entries(report.sources).filter(
    ([, { lines }]) => Object.keys(lines).length,
  );
  const libraries = sources
    .filter(([, source]) => source.library)
    .map((entry) => listing(report, entry[0], [entry]))
    .sort((a, b) => b.traced - a.traced);
  const own = listing(
    report,
    "",
    sources
      .filter(([, source]) => !source.library)
      .sort(([, a], [, b]) => (a.cell ?? 0) - (b.cell ?? 0)),
  );
  return own.rows.length ? [own, ...libraries] : libraries;
});

/** Why each line ran as plain Python, by `lineKey`. */
export const eagerLines = once((report: Report) => {
  const reasons = new Map<string, string>();
  for (const { location, last_line, reason } of report.eager) {
    for (let line = location.line; line <= last_line; line++) {
      reasons.set(lineKey({ file: location.file, line }), reason);
    }
  }
  return reasons;
});

/** The break at each line, by `lineKey`: at the user's line, and where in a library it happened. */
export const breakLines = once(
  ({ breaks }: Report) =>
    new Map(
      breaks.flatMap((each) =>
        [each.location, each.stack.at(-1)].flatMap((at) =>
          at ? [[lineKey(at), each] as const] : [],
        ),
      ),
    ),
);

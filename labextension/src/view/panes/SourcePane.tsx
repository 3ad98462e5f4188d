import type { ComponentChildren } from "preact";
import { fileName } from "../../report/format";
import { graphNumber, graphsByLine, lineKey, once } from "../../report/lookup";
import type { Graph, Report } from "../../report/types";
import { LINE_HEIGHT } from "../parts/Code";
import { Empty, GraphChip } from "../parts/controls";
import { highlighter, widthOf } from "../parts/highlight";
import { Icon } from "../parts/Icon";
import { Pane } from "../parts/Panes";
import { Rows } from "../parts/Rows";
import { useStore } from "../store";

interface Line {
  file: string;
  line: number;
  key: string;
  text: string;
  coloured(): ComponentChildren;
}

/** A file's name, or the lines left out between two functions. */
interface Divider {
  key?: undefined;
  file: string;
  text: string;
}

/** All of the report's source as one list: the user's own first, then libraries. */
const listingOf = once((report: Report) => {
  const sources = Object.entries(report.sources).filter(
    ([, { lines }]) => Object.keys(lines).length,
  );
  const rows: (Line | Divider)[] = [];
  for (const [file, source] of sources.sort(
    ([, a], [, b]) => Number(a.library) - Number(b.library),
  )) {
    const name = fileName(file, source.cell) + (source.library ? " (library)" : "");
    if (sources.length > 1) rows.push({ file, text: name });
    const numbers = Object.keys(source.lines).map(Number);
    const texts = Object.values(source.lines);
    const coloured = highlighter(texts, "python");
    for (const [index, line] of numbers.entries()) {
      if (index && numbers[index - 1] !== line - 1) rows.push({ file, text: "" });
      const [key, text] = [lineKey({ file, line }), texts[index] ?? ""];
      rows.push({ file, line, key, text, coloured: () => coloured(index) });
    }
  }
  const [file, only] = sources.length === 1 ? (sources[0] ?? []) : [];
  const last = rows.reduce((most, row) => (row.key ? Math.max(most, row.line) : most), 10);
  return {
    rows,
    name: file && only ? fileName(file, only.cell) : "",
    digits: `${String(last).length}ch`,
    width: widthOf(
      rows.map((row) => row.text),
      12,
    ),
  };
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

const breakLines = once(
  (report: Report) =>
    new Map(
      report.breaks.flatMap(({ location, reason }) =>
        location ? [[lineKey(location), reason]] : [],
      ),
    ),
);

export function SourcePane() {
  const store = useStore();
  const [report, graph, relatives] = [store.report.value, store.graph.value, store.relatives.value];
  const { rows, name, digits, width } = listingOf(report);
  const inGraph = (row: Line | Divider) =>
    row.key &&
    graphsByLine(report)
      .get(row.key)
      ?.has(graph as Graph);
  return (
    <Pane
      label="Source"
      heading={
        <h3>
          Source <small>{name}</small>
        </h3>
      }
    >
      {rows.length === 0 ? (
        <Empty title="No source" text="This report does not hold the text of the compiled code." />
      ) : (
        <Rows
          label="Source lines"
          class="code source"
          items={rows}
          height={LINE_HEIGHT}
          width={width}
          mark={(row) => (row.key ? relatives.mark(row.key) : undefined)}
          focus={relatives.line ? rows.findIndex((row) => row.key === relatives.line) : -1}
          start={rows.findIndex(inGraph)}
          canPick={(row) => Boolean(row.key && row.text.trim())}
          onPick={(row) => store.selectLine(row as Line)}
          row={(row) =>
            row.key === undefined ? (
              <span class={row.text ? "file" : "gap"} title={row.file}>
                <span>{row.text || "⋯"}</span>
              </span>
            ) : (
              <>
                <span class="gutter">
                  <span style={{ width: digits }}>{row.line}</span>
                  <span class="fate">{row.text.trim() && <Fate line={row.key} />}</span>
                </span>
                <span>{row.coloured()}</span>
              </>
            )
          }
        />
      )}
      <footer class="legend">
        {graph && (
          <span>
            <GraphChip number={graphNumber(report, graph.id)} /> in graph
          </span>
        )}
        {report.breaks.length > 0 && (
          <span>
            <Icon name="break" /> break
          </span>
        )}
        {report.eager.length > 0 && (
          <span>
            <span class="eager-chip">py</span> ran eagerly
          </span>
        )}
      </footer>
    </Pane>
  );
}

/** Where a line went: into which graph, or into none. */
function Fate({ line }: { line: string }) {
  const store = useStore();
  const [report, shown] = [store.report.value, store.graph.value];
  const graphs = [...(graphsByLine(report).get(line) ?? [])];
  const numbers = graphs.map((graph) => graphNumber(report, graph.id));
  const number = shown && graphs.includes(shown) ? graphNumber(report, shown.id) : numbers[0];
  const [broke, eager] = [breakLines(report).get(line), eagerLines(report).get(line)];
  return (
    <>
      {number ? (
        <GraphChip number={number} title={`In graph ${numbers.join(", ")}`} />
      ) : (
        eager !== undefined && (
          <span class="eager-chip" title={`Ran eagerly: ${eager}`}>
            py
          </span>
        )
      )}
      {broke !== undefined && (
        <span class="broke" title={`Graph break: ${broke}`}>
          <Icon name="break" label="graph break" />
        </span>
      )}
    </>
  );
}

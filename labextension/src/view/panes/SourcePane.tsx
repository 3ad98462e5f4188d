import { useLayoutEffect } from "preact/hooks";
import { graphsByLine, isOperation, linesOf, tracedNodes } from "../../report/lookup";
import type { Graph } from "../../report/types";
import { LINE_HEIGHT, outdented } from "../parts/Code";
import { Empty, GraphChip, Select } from "../parts/controls";
import { Icon } from "../parts/Icon";
import { Pane } from "../parts/Panes";
import { Rows } from "../parts/Rows";
import { useStore } from "../store";
import { breakLines, type Divider, eagerLines, type Line, listingsOf } from "./listings";

export function SourcePane() {
  const store = useStore();
  const [report, graph, relatives] = [store.report.value, store.graph.value, store.relatives.value];
  const listings = listingsOf(report);
  const chosen = store.setting<string | null>("source.listing", null);
  useLayoutEffect(() => {
    const holder = listings.find(({ indexes }) => indexes.has(relatives.line ?? ""));
    if (holder) chosen.value = holder.id;
  }, [store.selection.value]);

  const inGraph = (row: Line | Divider) =>
    row.key &&
    graphsByLine(report)
      .get(row.key)
      ?.has(graph as Graph);
  // Of a model from a library, the user's own code holds only the call.
  const traced = listings.map(({ rows }) => rows.filter(inGraph).length);
  const richest = (traced[0] ?? 0) > 1 ? 0 : traced.indexOf(Math.max(...traced));
  const listing = listings.find(({ id }) => id === chosen.value) ?? listings[richest];
  const start = (graph ? tracedNodes(graph) : [])
    .filter(isOperation)
    .flatMap((node) => linesOf(node).reverse())
    .find((key) => listing?.indexes.has(key));
  const longestId = Math.max(3, ...report.graphs.map(({ id }) => id.length));
  return (
    <Pane
      label="Source"
      heading={
        listing && listings.length > 1 ? (
          <Select
            label="Source file"
            value={listing.id}
            options={listings.map(({ id, name }) => [id, id ? `${name} (library)` : name])}
            onChange={(id) => (chosen.value = id)}
          />
        ) : (
          <h3>
            Source <small>{listing?.name}</small>
          </h3>
        )
      }
    >
      {!listing ? (
        <Empty title="No source" text="This report does not hold the text of the compiled code." />
      ) : (
        <Rows
          label="Source lines"
          class="code source"
          key={listing.id}
          items={listing.rows}
          height={LINE_HEIGHT}
          width={listing.width}
          mark={(row) =>
            row.key === undefined
              ? undefined
              : row.keys.map((key) => relatives.mark(key)).find(Boolean)
          }
          focus={listing.indexes.get(relatives.line ?? "")}
          start={listing.indexes.get(start ?? "")}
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
                  <span style={{ width: listing.digits }}>{row.line}</span>
                  <span class="fate" style={{ "--id": longestId }}>
                    {row.text.trim() && <Fate line={row.key} />}
                  </span>
                </span>
                <span style={outdented(row.text, 0.5)}>{row.coloured()}</span>
              </>
            )
          }
        />
      )}
      <footer class="legend">
        {graph && (
          <span>
            <GraphChip id={graph.id} /> in graph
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
  const graph = graphs.find((each) => each === shown) ?? graphs[0];
  const [broke, eager] = [breakLines(report).get(line), eagerLines(report).get(line)];
  return (
    <>
      {graph ? (
        <GraphChip id={graph.id} title={`In graph ${graphs.map(({ id }) => id).join(", ")}`} />
      ) : (
        eager !== undefined && (
          <span class="eager-chip" title={`Ran eagerly: ${eager}`}>
            py
          </span>
        )
      )}
      {broke !== undefined && (
        <span class="broke" title={`Graph break: ${broke.reason}`}>
          <Icon name="break" label="graph break" />
        </span>
      )}
    </>
  );
}

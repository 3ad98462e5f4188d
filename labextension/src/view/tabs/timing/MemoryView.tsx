/** A profile's memory: the chart, and what is alive at the point picked on it. */

import { bytes, count, place, shortPath } from "../../../report/format";
import { dotted, graphById, lineKey, nodesOf } from "../../../report/lookup";
import type { Held, MemoryChart, Report } from "../../../report/types";
import { SourcePane } from "../../panes/SourcePane";
import { Bar, Name, Segmented } from "../../parts/controls";
import { Pane, Panes } from "../../parts/Panes";
import { Prose } from "../../parts/Prose";
import { Rows } from "../../parts/Rows";
import { useStore } from "../../store";
import { Chart } from "./Chart";

/** In the order of the figure's traces. */
const SIDES = ["eager", "compiled"] as const;
type Side = (typeof SIDES)[number];

export function MemoryView({ profile, figure }: MemoryChart) {
  const store = useStore();
  const memory = store.report.value.profiles[profile]?.memory;
  const picked = store.setting<{ side: Side; index?: number }>(`memory.${profile}`, {
    side: "compiled",
  });
  const { side } = picked.value;
  const trace = memory?.[side];
  const index = picked.value.index ?? trace?.peak ?? 0;
  const point = trace?.points[index];
  if (!trace || !point) return null;
  const alive = trace.held.filter(({ start, end }) => start <= index && index < end);
  return (
    <section class="memory" aria-label="Memory">
      <Panes name="memory-panes" shares={[0.5, 0.5]}>
        <div class="pane">
          <Chart
            json={figure}
            cursor={{ x: point.position, y: point.nbytes }}
            onPick={(curve, at) => (picked.value = { side: SIDES[curve] ?? side, index: at })}
          />
          <div class="picker">
            <Segmented<Side>
              label="Side"
              value={side}
              options={[
                ["compiled", "Compiled"],
                ["eager", "Eager"],
              ]}
              onChange={(other) => (picked.value = { side: other })}
            />
            <input
              type="range"
              aria-label="Point in the call"
              max={trace.points.length - 1}
              value={index}
              onInput={(event) =>
                (picked.value = { side, index: event.currentTarget.valueAsNumber })
              }
            />
            <button
              type="button"
              class="button"
              disabled={index === trace.peak}
              onClick={() => (picked.value = { side })}
            >
              Peak
            </button>
          </div>
          <SourcePane />
        </div>
        <Pane
          label="Alive"
          heading={
            <h3>
              {index === trace.peak ? "At the peak" : "Alive"}{" "}
              <small>
                {bytes(point.nbytes)} in {count(alive.length, "tensor")}
                {point.doing && `, at ${point.doing}`}
              </small>
            </h3>
          }
        >
          <Alive items={alive} />
        </Pane>
      </Panes>
    </section>
  );
}

/** The node whose value it is. A private compile's graphs are in no report. */
function nodeOf(report: Report, { graph, stage, node }: Held) {
  const nodes = graphById(report, graph)?.stages[stage];
  return nodes && nodesOf(nodes).get(node);
}

function Alive({ items }: { items: Held[] }) {
  const store = useStore();
  const [report, relatives] = [store.report.value, store.relatives.value];
  const lineOf = (held: Held) => held.library_line ?? held.location;
  const mark = (held: Held) => {
    const [node, line] = [nodeOf(report, held), lineOf(held)];
    if (node) return relatives.mark(node);
    return line && relatives.mark(lineKey(line)) ? "related" : undefined;
  };
  const pick = (held: Held) => {
    const [{ graph, stage, node: name }, line] = [held, lineOf(held)];
    if (graph && nodeOf(report, held)) store.select({ kind: "node", graph, stage, name });
    else if (line) store.selectLine(line);
  };
  return (
    <Rows
      label="Alive tensors"
      class="saved"
      items={items}
      height={40}
      mark={mark}
      onPick={pick}
      row={(held) => {
        const line = lineOf(held);
        return (
          <>
            <Name text={held.label} />
            <Bar share={held.nbytes / (items[0]?.nbytes || 1)}>{bytes(held.nbytes)}</Bar>
            <small title={held.why}>
              {[shortPath(dotted(held.module)), line && place(line)].map(
                (part) => part && `${part} · `,
              )}
              <Prose text={held.why} />
              {held.view_nbytes !== null && `, through a view of ${bytes(held.view_nbytes)}`}
            </small>
          </>
        );
      }}
    />
  );
}

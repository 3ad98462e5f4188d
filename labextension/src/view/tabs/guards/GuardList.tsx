import { useLayoutEffect, useMemo } from "preact/hooks";
import { count, seconds } from "../../../report/format";
import { guardThatFailed } from "../../../report/lookup";
import { matcher } from "../../../report/search";
import type { Graph, Guard } from "../../../report/types";
import { Empty, Search } from "../../parts/controls";
import { widthOf } from "../../parts/highlight";
import { Icon } from "../../parts/Icon";
import { Place } from "../../parts/Place";
import { Prose } from "../../parts/Prose";
import { Rows } from "../../parts/Rows";
import { Table } from "../../parts/Table";
import { useStore } from "../../store";

type Group = Guard["group"];
type Row = Guard | { heading: Group; size: number; closed: boolean };

const GROUPS: Record<Group, string> = {
  argument: "Arguments",
  module: "Modules and parameters",
  global: "Globals and closures",
  torch: "torch's own state",
};

/** A guard's text without its subject, which has a column of its own. */
function predicate({ source, text }: Guard): string {
  const subject = `\`${source}\` `;
  return text.startsWith(subject) ? text.slice(subject.length) : text;
}

export function GuardList({ graph }: { graph: Graph }) {
  const store = useStore();
  const [report, relatives] = [store.report.value, store.relatives.value];
  const query = store.setting("guards.query", "");
  const closed = store.setting<Group[]>("guards.closed", []);
  const toggle = (group: Group) => {
    const others = closed.value.filter((each) => each !== group);
    closed.value = closed.value.includes(group) ? others : [...others, group];
  };
  useLayoutEffect(() => {
    const group = graph.guards.find((guard) => guard === relatives.selected)?.group;
    if (group && closed.value.includes(group)) toggle(group);
  }, [store.selection.value]);

  const sourceWidth = useMemo(
    () =>
      widthOf(
        graph.guards.map(({ source }) => source),
        1,
      ),
    [graph],
  );
  const { rows, shown } = useMemo(() => {
    const matches = matcher(query.value);
    const wanted = query.value
      ? graph.guards.filter((g) => matches(g.source, g.text, g.kind, g.code))
      : graph.guards;
    const rows = (Object.keys(GROUPS) as Group[]).flatMap((heading): Row[] => {
      const members = wanted.filter((guard) => guard.group === heading);
      const isClosed = closed.value.includes(heading) && !query.value;
      const head = { heading, size: members.length, closed: isClosed };
      return members.length ? [head, ...(isClosed ? [] : members)] : [];
    });
    return { rows, shown: wanted.length };
  }, [graph, query.value, closed.value]);

  // For each guard that failed, the first graph that had to be compiled because of it.
  const failed = new Map<Guard | undefined, string>();
  for (const recompile of report.recompiles.toReversed()) {
    for (const failure of recompile.failures.filter((each) => each.graph === graph.id)) {
      failed.set(guardThatFailed(graph, failure), recompile.graph);
    }
  }

  if (!graph.guards.length) {
    return <Empty title="No guards" text="This report does not hold the guards of this graph." />;
  }
  return (
    <>
      <Rows
        label="Guards"
        class="guard-list"
        items={rows}
        height={24}
        mark={(row) => ("heading" in row ? undefined : relatives.mark(row))}
        canPick={(row) => !("heading" in row)}
        onPick={(row) => {
          const { source, code } = row as Guard;
          store.select({ kind: "guard", graph: graph.id, source, code });
        }}
        row={(row) =>
          "heading" in row ? (
            <button
              type="button"
              class="group"
              aria-expanded={!row.closed}
              onClick={() => toggle(row.heading)}
            >
              <Icon name={row.closed ? "right" : "down"} />
              {GROUPS[row.heading]} <small>{row.size.toLocaleString("en")}</small>
            </button>
          ) : (
            <>
              <span class="mono tail" style={{ width: sourceWidth }} title={row.source}>
                <bdi>{row.source}</bdi>
              </span>
              <span title={row.text}>
                <Prose text={predicate(row)} />
              </span>
              {failed.has(row) && (
                <span class="badge warning">failed → graph {failed.get(row)}</span>
              )}
            </>
          )
        }
      />
      <footer>
        <Search label="Filter guards" query={query} />
        <small class="tools">
          {query.value && `${shown.toLocaleString("en")} of `}
          {count(graph.guards.length, "guard")}
          {graph.guard_s !== null && `, checked in ${seconds(graph.guard_s)} a call`}
        </small>
      </footer>
    </>
  );
}

export function Symbols({ graph }: { graph: Graph }) {
  if (!graph.symbols.length) {
    const text =
      "Every size in this graph is fixed. torch leaves a size open once it has seen it change, " +
      "or from the start with `%%jit --dynamic`.";
    return <Empty title="No symbolic sizes" text={text} />;
  }
  return (
    <Table
      label="Symbolic sizes"
      items={graph.symbols}
      columns={[
        { name: "Symbol", width: "64px", value: (symbol) => symbol.name },
        {
          name: "Stands for",
          width: "2fr",
          value: (s) => s.source,
          cell: (s) => <code>{s.source}</code>,
        },
        { name: "Compiled at", width: "90px", value: (symbol) => symbol.example },
        { name: "Range", width: "1fr", value: (symbol) => symbol.range },
        {
          name: "Where",
          width: "1fr",
          value: (symbol) => symbol.location?.line ?? null,
          cell: (symbol) => <Place location={symbol.location} />,
        },
      ]}
    />
  );
}

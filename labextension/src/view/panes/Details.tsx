import type { ComponentChildren } from "preact";
import {
  amount,
  bytes,
  count,
  exampleSizes,
  place,
  seconds,
  spelled,
  tensorType,
} from "../../report/format";
import { kernelsByNode } from "../../report/kernelNodes";
import {
  graphById,
  graphsByLine,
  kernelsOf,
  kernelTimes,
  lineKey,
  modulesOf,
  nodesOf,
  shownName,
  stagesOf,
  usersOf,
} from "../../report/lookup";
import type { Selection } from "../../report/relatives";
import type { Graph, Guard, Hook, Kernel, Node, Stage } from "../../report/types";
import { Place } from "../parts/Place";
import { Prose } from "../parts/Prose";
import { useStore } from "../store";
import { breakLines, eagerLines } from "./listings";

const MOST_LINKS = 6;

/** A strip under the panes that describes the selection. */
export function Details({ hint }: { hint: string }) {
  const store = useStore();
  const selection = store.selection.value;
  const known = selection && (selection.kind === "module" || store.relatives.value.selected);
  return (
    <aside class="details" aria-label="Selection" aria-live="polite">
      {known ? <Described selection={selection} /> : <span class="muted">{hint}</span>}
    </aside>
  );
}

function Described({ selection }: { selection: Selection }) {
  const store = useStore();
  const { selected } = store.relatives.value;
  switch (selection.kind) {
    case "line":
      return <LineDetails file={selection.file} line={selection.line} />;
    case "node":
      return <NodeDetails node={selected as Node} at={selection} />;
    case "kernel":
      return <KernelDetails kernel={selected as Kernel} />;
    case "guard":
      return <GuardDetails guard={selected as Guard} />;
    case "hook":
      return <HookDetails hook={selected as Hook} />;
    case "module":
      return (
        <>
          <b>{spelled(selection.path)}</b>
          <span>{modulesOf(store.report.value).get(selection.path)}</span>
        </>
      );
  }
}

function Fact({ name, children }: { name: string; children: ComponentChildren }) {
  if (!children) return null;
  return (
    <span>
      <span class="muted">{name}</span> {children}
    </span>
  );
}

function LineDetails({ file, line }: { file: string; line: number }) {
  const store = useStore();
  const [report, graph, relatives] = [store.report.value, store.graph.value, store.relatives.value];
  const key = lineKey({ file, line });
  const location = { file, line, cell: report.sources[file]?.cell ?? null, function: "" };
  const graphs = [...(graphsByLine(report).get(key) ?? [])];
  const broke = breakLines(report).get(key);
  const explained = report.findings.find(
    ({ code, location }) => code === "graph-break" && location && lineKey(location) === key,
  );
  const eager = eagerLines(report).get(key);
  const nodes = Object.entries(graph?.stages ?? {}).flatMap(([name, stage]) => {
    const number = stage.nodes.filter((node) => relatives.mark(node)).length;
    return number && ["dynamo", "forward", "backward"].includes(name)
      ? `${number} ${shownName(graph, name)}`
      : [];
  });
  const kernels = kernelsOf(report).filter((k) => k.graph === graph?.id && relatives.mark(k));
  return (
    <>
      {location.cell === null ? <b>{place(location)}</b> : <Place location={location} />}
      <Fact name="graph">{graphs.map(({ id }) => id).join(", ")}</Fact>
      <Fact name="nodes">{nodes.join(", ")}</Fact>
      {kernels.length > 0 && <span>{count(kernels.length, "kernel")}</span>}
      <Fact name="break">{broke && <Prose text={explained?.message ?? broke.reason} />}</Fact>
      <Fact name="ran eagerly">{eager && <Prose text={eager} />}</Fact>
      {!graphs.length && !broke && !eager && (
        <span class="muted">No node comes from this line.</span>
      )}
    </>
  );
}

function NodeDetails({ node, at }: { node: Node; at: Selection & { kind: "node" } }) {
  const store = useStore();
  const graph = graphById(store.report.value, at.graph) as Graph;
  const stage = stagesOf(graph).get(at.stage) as Stage;
  const kernels = kernelsByNode(graph, at.stage).get(node);
  const { backward } = graph.stages;
  const isAten = ["forward", "backward"].includes(at.stage);
  const saved = isAten && graph.saved.find(({ name }) => name === node.name);
  const links = (nodes: Node[], where = at.stage) =>
    nodes.length > 0 && (
      <span class="links">
        {nodes.slice(0, MOST_LINKS).map(({ name }) => (
          <button
            key={name}
            type="button"
            class="link"
            onClick={() => store.select({ ...at, stage: where, name })}
          >
            {name}
          </button>
        ))}
        {nodes.length > MOST_LINKS && `and ${nodes.length - MOST_LINKS} more`}
      </span>
    );
  return (
    <>
      <b>{node.name}</b>
      <code>{node.op === "placeholder" ? `input ${node.label}` : node.target}</code>
      {node.op !== "placeholder" && (
        <Fact name="value">{node.label && <code>{node.label}</code>}</Fact>
      )}
      {tensorType(node) && <code>{tensorType(node)}</code>}
      {node.recomputed && <span class="badge recomputed">recomputed</span>}
      <Place location={node.location} />
      <Fact name="module">{spelled(node.module)}</Fact>
      <Fact name="from">
        {links([...new Set(node.inputs)].flatMap((name) => nodesOf(stage).get(name) ?? []))}
      </Fact>
      <Fact name="to">{links(usersOf(stage).get(node.name) ?? [])}</Fact>
      <Fact name="needed by">
        {saved &&
          backward &&
          links(
            saved.needed_by.flatMap((name) => nodesOf(backward).get(name) ?? []),
            "backward",
          )}
      </Fact>
      <Fact name="kernel">
        {kernels && (
          <span class="links">
            {kernels.slice(0, MOST_LINKS).map((kernel, index) => (
              <button
                key={index}
                type="button"
                class="link"
                onClick={() => store.selectKernel(kernel)}
              >
                {kernel.name}
              </button>
            ))}
          </span>
        )}
      </Fact>
    </>
  );
}

function KernelDetails({ kernel }: { kernel: Kernel }) {
  const report = useStore().report.value;
  const [time, graph] = [kernelTimes(report).get(kernel), graphById(report, kernel.graph)];
  return (
    <>
      <b>{kernel.name}</b>
      <span>{kernel.phase}</span>
      <Fact name="time">{time !== undefined && seconds(time)}</Fact>
      <Fact name="moves about">{kernel.nbytes !== null && bytes(kernel.nbytes)}</Fact>
      <Fact name="operations">{kernel.flops !== null && amount(kernel.flops)}</Fact>
      {graph && (kernel.nbytes ?? kernel.flops) !== null && (
        <Fact name="for">{exampleSizes(graph)}</Fact>
      )}
      {kernel.locations.slice(0, MOST_LINKS).map((location) => (
        <Place key={lineKey(location)} location={location} />
      ))}
    </>
  );
}

function GuardDetails({ guard }: { guard: Guard }) {
  return (
    <>
      <span>
        <Prose text={guard.text} />
      </span>
      <span class="badge">{guard.kind}</span>
      <Place location={guard.location} />
      {guard.code && <code>{guard.code}</code>}
    </>
  );
}

function HookDetails({ hook }: { hook: Hook }) {
  const store = useStore();
  const inGraph = hook.nodes.length > 0 && graphById(store.report.value, hook.graph);
  const showNodes = () => {
    store.setting<string | null>("pipeline.stage", null).value = hook.stage;
    store.tab.value = "pipeline";
  };
  return (
    <>
      <b>{hook.name}</b>
      <span>
        {hook.kind} hook on <code>{hook.owner === "*" ? "every module" : hook.owner}</code>
      </span>
      <Place location={hook.location} />
      {inGraph && (
        <button type="button" class="link" onClick={showNodes}>
          Show its {count(hook.nodes.length, "node")}
        </button>
      )}
      <span>
        <Prose text={hook.note} />
      </span>
      <Fact name="missed by the call at">
        {hook.skipped_in && <Place location={hook.skipped_in} />}
      </Fact>
      {hook.frozen.map(({ source, used, current }) => (
        <span key={source}>
          <code>{source}</code> was traced as {used}, but is {current} in backward.
        </span>
      ))}
    </>
  );
}

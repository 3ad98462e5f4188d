import {
  bytes,
  count,
  exampleSizes,
  opName,
  place,
  shortPath,
  sum,
  tensorType,
} from "../../report/format";
import { isLibraryNode } from "../../report/homes";
import { makerOf, nodesOf } from "../../report/lookup";
import type { Graph, Saved } from "../../report/types";
import { GraphPane } from "../graph/GraphPane";
import { Details } from "../panes/Details";
import { SourcePane } from "../panes/SourcePane";
import { Bar, Empty, Name } from "../parts/controls";
import { Pane, Panes } from "../parts/Panes";
import { Prose } from "../parts/Prose";
import { Rows } from "../parts/Rows";
import { useStore } from "../store";
import { NoGraph } from "./NoGraph";

export function Backward() {
  const graph = useStore().graph.value;
  if (!graph) return <NoGraph />;
  if (graph.kind === "compiled-autograd") return <CompiledAutograd graph={graph} />;
  if (graph.export) {
    return <Empty title="No backward graph" text="An exported program is a forward alone." />;
  }
  if (!graph.stages.forward || !graph.stages.backward) {
    const text = graph.stages.forward
      ? "This graph was compiled for inference. Call it with grad mode on, and with an input or parameter that has `requires_grad=True`."
      : `The \`${graph.backend}\` backend does not go through AOTAutograd. Try \`%%jit --backend aot_eager\`.`;
    return <Empty title="No backward graph" text={text} />;
  }
  return (
    <>
      <Panes name="backward" shares={[0.23, 0.25, 0.25, 0.27]}>
        <SourcePane />
        <Half label="Forward" graph={graph} stageName="forward" />
        <Half label="Backward" graph={graph} stageName="backward" />
        <SavedTensors graph={graph} />
      </Panes>
      <Details hint="Select a forward node to see its gradient's nodes, or a saved tensor to see where it is made and used." />
    </>
  );
}

function Half(props: { label: string; graph: Graph; stageName: string }) {
  return <GraphPane {...props} heading={<h3>{props.label}</h3>} colouring="plain" />;
}

function CompiledAutograd({ graph }: { graph: Graph }) {
  const stageName = graph.stages.forward ? "forward" : "dynamo";
  return (
    <>
      <p class="notice">
        <Prose text="This graph is a whole `.backward()` call, as compiled autograd captured it. It has no forward: its inputs are the gradient and what forward saved." />
      </p>
      <Panes name="two-panes" shares={[0.5, 0.5]}>
        <SourcePane />
        <Half label="Backward" graph={graph} stageName={stageName} />
      </Panes>
      <Details hint="Select a node to see what it computes." />
    </>
  );
}

/** The backward op that needs a saved tensor, and the forward one that it differentiates. */
function need(graph: Graph, { needed_by, needed_for }: Saved): string {
  const nodes = graph.stages.backward && nodesOf(graph.stages.backward);
  const first = nodes?.get(needed_by[0] ?? "");
  if (!first) return "";
  const more = needed_by.length > 1 ? `, and ${needed_by.length - 1} more` : "";
  return `for ${opName(first)}${needed_for[0] ? ` in backward of ${needed_for[0]}` : ""}${more}`;
}

function SavedTensors({ graph }: { graph: Graph }) {
  const store = useStore();
  const relatives = store.relatives.value;
  const saved = graph.saved.toSorted((a, b) => +a.is_input - +b.is_input || b.nbytes - a.nbytes);
  const kept = sum(saved.filter((each) => !each.is_input).map((each) => each.nbytes));
  const largest = saved[0]?.nbytes || 1;
  const eager = graph.eager_saved_nbytes;
  const most = Math.max(kept, eager ?? 0, 1);
  const nodeOf = ({ name }: Saved) =>
    graph.stages.forward && nodesOf(graph.stages.forward).get(name);
  const recomputed = graph.stages.backward?.nodes.filter((node) => node.recomputed).length ?? 0;
  const where = (each: Saved) => {
    const module = each.is_input ? "" : shortPath(makerOf(graph, each)?.module ?? "");
    // All of a library's model is at the one line that calls it.
    const line =
      module && isLibraryNode(graph, makerOf(graph, each)?.origin) ? null : each.location;
    return [line && place(line), module].filter(Boolean).join(", ");
  };
  return (
    <Pane
      label="Saved tensors"
      heading={
        <h3>
          Saved <small>{count(saved.length, "tensor")}</small>
        </h3>
      }
    >
      <dl
        class="totals"
        title="Memory kept from forward until backward, inputs aside. Each storage counts once, and whole"
      >
        <dt>Compiled keeps</dt>
        <dd>
          <Bar share={kept / most}>{bytes(kept)}</Bar>
        </dd>
        {eager !== null && (
          <>
            <dt>Eager keeps</dt>
            <dd>
              <Bar share={eager / most}>{bytes(eager)}</Bar>
            </dd>
          </>
        )}
        {recomputed > 0 && (
          <>
            <dt>Recomputes</dt>
            <dd class="numeric">
              <span class="badge recomputed">↻ {count(recomputed, "node")}</span>
            </dd>
          </>
        )}
      </dl>
      {exampleSizes(graph) && (
        <p class="notice">
          The bytes are for the call that it was compiled in, where{" "}
          <code>{exampleSizes(graph)}</code>.
        </p>
      )}
      <Rows
        label="Saved tensors"
        class="saved"
        items={saved}
        height={56}
        mark={(each) => relatives.mark(nodeOf(each) ?? "")}
        onPick={({ name }) =>
          store.select({ kind: "node", graph: graph.id, stage: "forward", name })
        }
        row={(each) => (
          <>
            <Name text={each.label || nodeOf(each)?.label || each.name} />
            {each.is_input ? (
              <span
                class="muted numeric"
                title="An input, or a view of one: it costs no new memory"
              >
                input, {bytes(each.nbytes)}
              </span>
            ) : (
              <Bar share={each.nbytes / largest}>{bytes(each.nbytes)}</Bar>
            )}
            <small>
              <span class="mono">{tensorType(each)}</span> {where(each)}
              {each.view_of && `, a view of ${each.view_of}`}
              {each.saved_shape && `, saved as [${each.saved_shape.join(", ")}]`}
            </small>
            <small title={need(graph, each)}>{need(graph, each)}</small>
          </>
        )}
      />
    </Pane>
  );
}

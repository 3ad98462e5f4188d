import { bytes, count, shortPath, sum, tensorType } from "../../report/format";
import { nodesOf } from "../../report/lookup";
import type { Graph, Saved, Stage } from "../../report/types";
import { GraphPane } from "../graph/GraphPane";
import { Details } from "../panes/Details";
import { Bar, Empty } from "../parts/controls";
import { Pane, Panes } from "../parts/Panes";
import { Rows } from "../parts/Rows";
import { useStore } from "../store";
import { NoGraph } from "./NoGraph";

export function Backward() {
  const graph = useStore().graph.value;
  if (!graph) return <NoGraph />;
  if (!graph.stages.forward || !graph.stages.backward) {
    const text = graph.stages.forward
      ? "This graph was compiled for inference. Call it with grad mode on, and with an input or parameter that has `requires_grad=True`."
      : `The \`${graph.backend}\` backend does not go through AOTAutograd. Try \`%%jit --backend aot_eager\`.`;
    return <Empty title="No backward graph" text={text} />;
  }
  return (
    <>
      <Panes name="backward" shares={[0.36, 0.38, 0.26]}>
        <GraphPane
          label="Forward"
          heading={<h3>Forward</h3>}
          graph={graph}
          stageName="forward"
          colouring="plain"
        />
        <GraphPane
          label="Backward"
          heading={<h3>Backward</h3>}
          graph={graph}
          stageName="backward"
          colouring="plain"
        />
        <SavedTensors graph={graph} />
      </Panes>
      <Details hint="Select a forward node to see its gradient's nodes, or a saved tensor to see where it is made and used." />
    </>
  );
}

/** Autograd saves a result through `detach`, whose own name says nothing. */
function valueName(stage: Stage | undefined, name: string): string {
  const node = stage && nodesOf(stage).get(name);
  const [input] = node?.target.includes("detach") ? node.inputs : [];
  return input ? valueName(stage, input) : node?.label || name;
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
  const where = (each: Saved) =>
    shortPath(nodeOf(each)?.module ?? "") || (each.location && `line ${each.location.line}`);
  return (
    <Pane
      label="Saved tensors"
      heading={
        <h3>
          Saved <small>{count(saved.length, "tensor")}</small>
        </h3>
      }
    >
      <dl class="totals" title="Memory kept from forward until backward, inputs aside">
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
      <Rows
        label="Saved tensors"
        class="saved"
        items={saved}
        height={40}
        mark={(each) => relatives.mark(nodeOf(each) ?? "")}
        onPick={({ name }) =>
          store.select({ kind: "node", graph: graph.id, stage: "forward", name })
        }
        row={(each) => (
          <>
            <span class="mono">{valueName(graph.stages.forward, each.name)}</span>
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
            </small>
          </>
        )}
      />
    </Pane>
  );
}

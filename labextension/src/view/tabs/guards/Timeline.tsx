import { batch } from "@preact/signals";
import { count, seconds } from "../../../report/format";
import { graphById, guardThatFailed } from "../../../report/lookup";
import type { Graph, GuardFailure, LimitHit } from "../../../report/types";
import { GraphChip } from "../../parts/controls";
import { Icon } from "../../parts/Icon";
import { Pane } from "../../parts/Panes";
import { Place } from "../../parts/Place";
import { Prose } from "../../parts/Prose";
import { useStore } from "../../store";

const FIRST_CAUSES: Record<Graph["kind"], string> = {
  function: "First call",
  resume: "Resumes after a break",
  "compiled-autograd": "Compiled autograd",
  export: "Exported",
};

/** Every compile in order, each with what caused it. */
export function Timeline() {
  const { graphs, limits } = useStore().report.value;
  return (
    <Pane label="Compiles">
      <ol class="timeline">
        {graphs.map((graph) => (
          <Compile key={graph.id} graph={graph} />
        ))}
        {limits.map((limit, index) => (
          <Limit key={index} limit={limit} />
        ))}
      </ol>
    </Pane>
  );
}

function Compile({ graph }: { graph: Graph }) {
  const store = useStore();
  const report = store.report.value;
  const recompile = report.recompiles.find((each) => each.graph === graph.id);
  const failure = recompile?.failures[0];
  const compare = () =>
    batch(() => {
      store.graphId.value = graph.id;
      store.setting<string | null>(`diff.base.${graph.id}`, null).value = null;
      store.setting("guards.view", "guards").value = "diff";
    });
  return (
    <li aria-current={graph === store.graph.value}>
      <button type="button" class="head" onClick={() => (store.graphId.value = graph.id)}>
        <GraphChip id={graph.id} />
        <b class="mono">{graph.function}</b>
        <small class="numeric">{graph.compile_s > 0 && seconds(graph.compile_s)}</small>
      </button>
      {graph.failed && (
        <p>
          <span class="badge error">the backend failed</span>
        </p>
      )}
      {recompile ? (
        <p>
          <span class="badge warning">recompile</span>{" "}
          <Prose text={failure?.text ?? recompile.reason} />
        </p>
      ) : (
        <p class="muted">
          {FIRST_CAUSES[graph.kind]} · {count(graph.guards.length, "guard")}
        </p>
      )}
      {failure && (
        <p class="links">
          <FailedGuard failure={failure} />
          <button type="button" class="link" onClick={compare}>
            Diff
          </button>
          <Place location={recompile?.call} />
        </p>
      )}
    </li>
  );
}

function Limit({ limit }: { limit: LimitHit }) {
  const [failure] = limit.failures;
  return (
    <li class="error">
      <span class="head">
        <Icon name="error" label="error" />
        <b class="mono">{limit.function}</b>
      </span>
      <p>
        Used up its {count(limit.limit, "compile")}: calls that miss now run eagerly.{" "}
        {failure && <Prose text={failure.text} />}
      </p>
      <p class="links">
        {failure && <FailedGuard failure={failure} />}
        <Place location={limit.call} />
      </p>
    </li>
  );
}

function FailedGuard({ failure }: { failure: GuardFailure }) {
  const store = useStore();
  const graph = graphById(store.report.value, failure.graph);
  const guard = graph && guardThatFailed(graph, failure);
  if (!graph || !guard) return null;
  const show = () =>
    batch(() => {
      store.showGuardList();
      store.select({ kind: "guard", graph: graph.id, source: guard.source, code: guard.code });
    });
  return (
    <button type="button" class="link" onClick={show}>
      The guard
    </button>
  );
}

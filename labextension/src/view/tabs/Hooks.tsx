import { count, pathFrom } from "../../report/format";
import { graphNumber, hookKey, isWithin } from "../../report/lookup";
import type { Hook } from "../../report/types";
import { Details } from "../panes/Details";
import { Empty, GraphChip } from "../parts/controls";
import { Icon } from "../parts/Icon";
import { Pane, Panes } from "../parts/Panes";
import { Place } from "../parts/Place";
import { Prose } from "../parts/Prose";
import { Rows } from "../parts/Rows";
import { useStore } from "../store";
import { flatten, type Module, type Step, stepsOf, treeOf } from "./hooks/flow";

const LANES = {
  graph: "In the compiled graph",
  "own-graph": "In a graph of its own",
  eager: "In Python, eagerly",
  skipped: "Never runs",
};
type Lane = keyof typeof LANES;
const HOW_TO_FILL =
  "Register one, as with `module.register_forward_hook(f)` or `tensor.register_hook(f)`, and call the target. Each is drawn where it really runs.";

function laneOf(step: Step): Lane {
  if ("module" in step) {
    const { traced, hooks } = step.module;
    return !traced && hooks.some((hook) => hook.placement === "eager") ? "eager" : "graph";
  }
  const { placement } = step.hook;
  return placement === "forward-graph" || placement === "backward-graph" ? "graph" : placement;
}

export function Hooks() {
  const report = useStore().report.value;
  const hasModules = treeOf(report).children.length > 0;
  const flow =
    report.hooks.length || report.functions.length ? (
      <Flow />
    ) : (
      <Empty title="No hooks" text={HOW_TO_FILL} />
    );
  if (report.unfilled.hooks && !report.hooks.length) return null;
  if (!hasModules && !report.hooks.length) return flow;
  return (
    <>
      {hasModules ? (
        <Panes name="hooks" shares={[0.28, 0.72]}>
          <ModuleTree />
          <Pane label="Where each hook runs">{flow}</Pane>
        </Panes>
      ) : (
        <Pane label="Where each hook runs">{flow}</Pane>
      )}
      <Details hint="Select a hook to see why it runs where it does." />
    </>
  );
}

function ModuleTree() {
  const store = useStore();
  const [report, selection, relatives] = [
    store.report.value,
    store.selection.value,
    store.relatives.value,
  ];
  const toggled = store.setting<string[]>("hooks.toggled", []);
  const isOpen = (module: Module) =>
    (module.depth < 2 || module.total > module.hooks.length) !==
    toggled.value.includes(module.path);
  const toggle = ({ path }: Module) => {
    const others = toggled.value.filter((each) => each !== path);
    toggled.value = toggled.value.includes(path) ? others : [...others, path];
  };
  const mark = (module: Module) => {
    if (selection?.kind === "module")
      return selection.path === module.path ? "selected" : undefined;
    return module.hooks.some((hook) => relatives.mark(hook)) ? "related" : undefined;
  };
  return (
    <Pane label="Modules">
      <Rows
        label="Modules"
        class="tree"
        items={flatten(treeOf(report), isOpen)}
        height={24}
        mark={mark}
        onPick={({ path }) => store.select({ kind: "module", path })}
        row={(module) => {
          const open = isOpen(module);
          const hooks = open
            ? module.hooks
            : report.hooks.filter((h) => isWithin(h.owner, module.path));
          const skipped = hooks.some((hook) => hook.placement === "skipped");
          return (
            <>
              <span class="twisty" style={{ marginLeft: `${module.depth * 12}px` }}>
                {module.children.length > 0 && (
                  <button
                    type="button"
                    aria-label={module.path}
                    aria-expanded={open}
                    onClick={() => toggle(module)}
                  >
                    <Icon name={open ? "down" : "right"} />
                  </button>
                )}
              </span>
              <b class="mono">{module.name}</b>
              <span class="muted">{module.type}</span>
              {hooks.length > 0 && (
                <span class={skipped ? "badge error" : "badge"}>
                  {skipped && <Icon name="warning" label="skipped" />}
                  {count(hooks.length, "hook")}
                </span>
              )}
            </>
          );
        }}
      />
    </Pane>
  );
}

/** A sequence diagram: time runs down, and each lane is a place where code can run. */
function Flow() {
  const report = useStore().report.value;
  const phases = (["forward", "backward"] as const)
    .map((phase) => ({ phase, steps: stepsOf(report, phase) }))
    .filter(({ phase, steps }) =>
      steps.some(
        (step) =>
          "hook" in step ||
          phase === "forward" ||
          report.graphs.some((graph) => graph.stages.backward),
      ),
    );
  const used = new Set(phases.flatMap(({ steps }) => steps.map(laneOf)));
  const lanes = (Object.keys(LANES) as Lane[]).filter(
    (l) => used.has(l) || l === "graph" || l === "eager",
  );
  return (
    <div class="flow" style={{ "--lanes": lanes.length }}>
      {report.hooks.length > 0 && (
        <>
          <div class="lanes">
            {lanes.map((lane) => (
              <b key={lane} class={lane}>
                {LANES[lane]}
              </b>
            ))}
          </div>
          {phases.map(({ phase, steps }) => (
            <Phase key={phase} name={phase} steps={steps} lanes={lanes} />
          ))}
        </>
      )}
      {report.functions.length > 0 && <h4>Custom autograd functions</h4>}
      {report.functions.map(({ name, forward_traced, backward_traced, location, note }, index) => (
        <p key={index} class="function">
          <b class="mono">{name}</b>
          <span>forward {forward_traced ? "is in the graph" : "runs eagerly"},</span>
          <span>backward {backward_traced ? "is in the graph" : "runs eagerly"}</span>
          <Place location={location} />
          <span class="muted">
            <Prose text={note} />
          </span>
        </p>
      ))}
    </div>
  );
}

const STEP_HEIGHT = 42;

function Phase({ name, steps, lanes }: { name: string; steps: Step[]; lanes: Lane[] }) {
  // The line that joins the steps passes by those that never run.
  const route = steps.flatMap((step, row) => {
    const runs = !("hook" in step && (step.hook.removed || step.hook.placement === "skipped"));
    return runs ? { x: lanes.indexOf(laneOf(step)) + 0.5, y: row + 0.5 } : [];
  });
  const path = route.map(({ x, y }, index) => (index ? `V${y}H${x}` : `M${x} ${y}`));
  return (
    <section aria-label={name}>
      <h4>{name} ↓</h4>
      <div class="steps" style={{ gridAutoRows: `${STEP_HEIGHT}px` }}>
        <svg
          viewBox={`0 0 ${lanes.length} ${steps.length}`}
          preserveAspectRatio="none"
          role="presentation"
        >
          <path d={path.join("")} />
        </svg>
        {steps.map((step, row) => (
          <div
            key={row}
            class={laneOf(step) === lanes.at(-1) ? "last" : undefined}
            style={{ gridRow: row + 1, gridColumn: lanes.indexOf(laneOf(step)) + 1 }}
          >
            {"hook" in step ? (
              <HookCard hook={step.hook} />
            ) : (
              <span class="work" title={step.module.path}>
                <span class="mono">{pathFrom(step.module.path, 0)}</span> {step.module.type}
              </span>
            )}
          </div>
        ))}
      </div>
    </section>
  );
}

function HookCard({ hook }: { hook: Hook }) {
  const store = useStore();
  const skipped = hook.placement === "skipped";
  const number = graphNumber(store.report.value, hook.graph);
  const where = `${hook.removed ? "removed, " : ""}${hook.kind} on ${hook.owner === "*" ? "all modules" : hook.owner}`;
  return (
    <button
      type="button"
      class={`hook ${hook.placement} ${hook.removed ? "removed" : ""}`}
      title={`${hook.name}: ${where}`}
      data-mark={store.relatives.value.mark(hook)}
      onClick={() => store.select({ kind: "hook", key: hookKey(hook) })}
    >
      {skipped ? (
        <Icon name="warning" label="skipped" />
      ) : (
        number > 0 && hook.placement !== "eager" && <GraphChip number={number} />
      )}
      <span>
        <b class="mono">{hook.name}</b>
        <small>{where}</small>
      </span>
      {hook.frozen.length > 0 && <span class="badge warning">stale value</span>}
    </button>
  );
}

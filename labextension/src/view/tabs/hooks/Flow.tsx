import type { ComponentChildren } from "preact";
import { count, shortPath } from "../../../report/format";
import { dotted, hookKey, modulesOf } from "../../../report/lookup";
import type { Hook, Pass } from "../../../report/types";
import { GraphChip } from "../../parts/controls";
import { Icon } from "../../parts/Icon";
import { Place } from "../../parts/Place";
import { Prose } from "../../parts/Prose";
import { useStore } from "../../store";
import { hooksApart, LANES, type Lane, laneOf, type Row, rowsOf } from "./rows";

const STEP_HEIGHT = 42;
const MOST_ROWS = 300;
const LONGEST_PATH = 24;
const NOT_WATCHED =
  "The order is recorded in a target's first call in a cell, and in that call's backward.";

/** A sequence diagram: time runs down, and each lane is a place where code can run. */
export function Flow() {
  const report = useStore().report.value;
  const passes = report.passes.map((pass) => ({ pass, rows: rowsOf(report, pass) }));
  const { skipped, idle, unordered } = hooksApart(report);
  const used = new Set([
    ...passes.flatMap(({ rows }) => rows.map((row) => row.lane)),
    ...[...skipped, ...unordered].map(laneOf),
  ]);
  const lanes = (Object.keys(LANES) as Lane[]).filter(
    (lane) => used.has(lane) || lane === "graph" || lane === "eager",
  );
  const reasons = new Set(report.passes.flatMap((pass) => pass.unseen || []));
  return (
    <div class="flow" style={{ "--lanes": lanes.length }}>
      {report.hooks.length > 0 && (
        <div class="lanes">
          {lanes.map((lane) => (
            <b key={lane} class={lane}>
              {LANES[lane]}
            </b>
          ))}
        </div>
      )}
      <Apart title="Skipped" hooks={skipped} lanes={lanes} />
      {passes.map(
        ({ pass, rows }, index) =>
          rows.length > 0 && <Steps key={index} pass={pass} rows={rows} lanes={lanes} />,
      )}
      <Apart title="Order not seen" hooks={unordered} lanes={lanes}>
        <Prose text={[...reasons].join(" ") || NOT_WATCHED} />
      </Apart>
      <Apart title="Did not run" hooks={idle} />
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

function Steps({ pass, rows, lanes }: { pass: Pass; rows: Row[]; lanes: Lane[] }) {
  const showsAll = useStore().setting("hooks.all", false);
  const shown = showsAll.value ? rows : rows.slice(0, MOST_ROWS);
  const path = shown.map(({ lane }, row) => {
    const [x, y] = [lanes.indexOf(lane) + 0.5, row + 0.5];
    return row ? `V${y}H${x}` : `M${x} ${y}`;
  });
  return (
    <section aria-label={pass.phase}>
      <header>
        <h4>{pass.phase} ↓</h4>
        <span class="mono">{pass.target}</span>
        <Place location={pass.location} />
      </header>
      <div class="steps" style={{ gridAutoRows: `${STEP_HEIGHT}px` }}>
        <svg
          viewBox={`0 0 ${lanes.length} ${shown.length}`}
          preserveAspectRatio="none"
          role="presentation"
        >
          <path d={path.join("")} />
        </svg>
        {shown.map((row, index) => (
          <div
            key={index}
            class={row.lane === lanes.at(-1) ? "last" : undefined}
            style={{ gridRow: index + 1, gridColumn: lanes.indexOf(row.lane) + 1 }}
          >
            {row.hook ? <HookCard hook={row.hook} run={row} /> : <Work row={row} pass={pass} />}
          </div>
        ))}
      </div>
      {shown.length < rows.length && (
        <button type="button" class="link more" onClick={() => (showsAll.value = true)}>
          Show the other {count(rows.length - shown.length, "step")}
        </button>
      )}
    </section>
  );
}

/** Hooks that no line joins. With `lanes`, each stands under the one that it belongs in. */
function Apart(props: {
  title: string;
  hooks: Hook[];
  lanes?: Lane[];
  children?: ComponentChildren;
}) {
  const { title, hooks, lanes } = props;
  if (!hooks.length) return null;
  const groups = lanes?.map((lane) => hooks.filter((hook) => laneOf(hook) === lane)) ?? [hooks];
  return (
    <section aria-label={title}>
      <header>
        <h4>{title}</h4>
        <span class="muted">{props.children}</span>
      </header>
      <div class={lanes ? "apart in-lanes" : "apart"}>
        {groups.map((group, index) => (
          <div key={index}>
            {group.map((hook, at) => (
              <HookCard key={at} hook={hook} />
            ))}
          </div>
        ))}
      </div>
    </section>
  );
}

/** A long path loses its start, since its end is what tells it from its neighbours. */
const short = (path: string) => (path.length > LONGEST_PATH ? `…${shortPath(dotted(path))}` : path);

function Work({ row: { modules, graph }, pass }: { row: Row; pass: Pass }) {
  const report = useStore().report.value;
  const [first] = modules;
  return (
    <span class="work" title={modules.join("\n")}>
      <GraphChip id={graph} />
      {!first ? (
        `the graph's ${pass.phase}`
      ) : modules.length > 1 ? (
        <>
          {count(modules.length, "module")}, to{" "}
          <span class="mono">{short(modules.at(-1) ?? first)}</span>
        </>
      ) : (
        <>
          <span class="mono">{short(first)}</span> {modulesOf(report).get(dotted(first))}
        </>
      )}
    </span>
  );
}

/** A hook, or one `run` of it: a global hook may be inlined for one module and eager for another. */
function HookCard({ hook, run }: { hook: Hook; run?: Row }) {
  const store = useStore();
  const report = store.report.value;
  const lane = run?.lane ?? laneOf(hook);
  const global = run?.modules[0] ? `${run.modules[0]}, as on all modules` : "all modules";
  const where = `${hook.removed ? "removed, " : ""}${hook.kind} on ${hook.owner === "*" ? global : hook.owner}`;
  return (
    <button
      type="button"
      class={`hook ${lane} ${hook.removed ? "removed" : ""}`}
      title={`${hook.name}: ${where}`}
      data-mark={store.relatives.value.mark(hook)}
      onClick={() => store.select({ kind: "hook", key: hookKey(report, hook) })}
    >
      {lane === "skipped" ? (
        <Icon name="warning" label="skipped" />
      ) : (
        lane !== "eager" && <GraphChip id={(run ?? hook).graph} />
      )}
      <span>
        <b class="mono">{hook.name}</b>
        <small>{where}</small>
      </span>
      {hook.frozen.length > 0 && <span class="badge warning">stale value</span>}
    </button>
  );
}

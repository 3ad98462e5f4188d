import type { ComponentChildren, FunctionComponent } from "preact";
import { useErrorBoundary } from "preact/hooks";
import { kernelsOf } from "../report/lookup";
import { About } from "./About";
import { Findings } from "./Findings";
import { Empty, IconButton, Select, stepFocus } from "./parts/controls";
import { Prose } from "./parts/Prose";
import { RepairPanel } from "./RepairPanel";
import { type Tab, useStore } from "./store";
import { Backward } from "./tabs/Backward";
import { Guards } from "./tabs/Guards";
import { Hooks } from "./tabs/Hooks";
import { Kernels } from "./tabs/Kernels";
import { Pipeline } from "./tabs/Pipeline";
import { Timing } from "./tabs/Timing";

const TABS: Record<Tab, [string, FunctionComponent]> = {
  pipeline: ["Pipeline", Pipeline],
  guards: ["Guards", Guards],
  hooks: ["Hooks", Hooks],
  backward: ["Backward", Backward],
  kernels: ["Kernels", Kernels],
  timing: ["Timing", Timing],
};

export function Inspector({ fill }: { fill: boolean }) {
  const store = useStore();
  const summaryOnly = store.summaryOnly.value;
  const lack = store.report.value.unfilled[store.tab.value];
  const [name, Body] = TABS[store.tab.value];
  return (
    <section
      class="inspector"
      aria-label="jitlab inspector"
      data-theme={store.dark.value ? "dark" : "light"}
      onKeyDown={(event) => event.key === "Escape" && store.select(null)}
    >
      <Summary />
      <Findings />
      <RepairPanel />
      {summaryOnly ? (
        <p class="notice">
          <Prose text={summaryOnly} />
        </p>
      ) : (
        <>
          <TabBar />
          <div class={fill ? "tab filling" : "tab"} role="tabpanel" aria-label={name}>
            {lack && (
              <p class="notice">
                <Prose text={lack} />
              </p>
            )}
            <Contained key={name}>
              <Body />
            </Contained>
          </div>
        </>
      )}
    </section>
  );
}

function Summary() {
  const store = useStore();
  const { title, facts } = store.content.value;
  const about = store.setting("about", false);
  return (
    <>
      <header class="summary">
        <h2>{title}</h2>
        <ul class="facts">
          {facts.map((fact) => (
            <li key={fact}>{fact}</li>
          ))}
        </ul>
        {store.live.value && (
          <span class="live" title="Calls in later cells update this inspector">
            live
          </span>
        )}
        <IconButton
          icon="info"
          label="Targets, versions and settings"
          pressed={about.value}
          onClick={() => (about.value = !about.value)}
        />
        {store.host.openInTab && (
          <IconButton icon="open" label="Open in its own tab" onClick={store.host.openInTab} />
        )}
      </header>
      {about.value && <About />}
    </>
  );
}

function TabBar() {
  const store = useStore();
  const [report, graph] = [store.report.value, store.graph.value];
  const counts: Partial<Record<string, number>> = {
    guards: graph?.guards.length,
    hooks: report.hooks.length,
    kernels: kernelsOf(report).length,
  };
  const perGraph = ["pipeline", "guards", "backward"].includes(store.tab.value);
  return (
    <nav class="tab-bar">
      <div role="tablist" onKeyDown={stepFocus}>
        {Object.entries(TABS).map(([tab, [name]]) => (
          <button
            key={tab}
            type="button"
            role="tab"
            aria-selected={tab === store.tab.value}
            tabIndex={tab === store.tab.value ? 0 : -1}
            onClick={() => (store.tab.value = tab as Tab)}
          >
            {tab === "guards" && graph?.export ? "Signature" : name}
            {!!counts[tab] && <small>{counts[tab].toLocaleString("en")}</small>}
          </button>
        ))}
      </div>
      {graph && perGraph && report.graphs.length > 1 && (
        <Select
          label="Graph"
          value={graph.id}
          options={report.graphs.map(({ id, kind, function: name }) => [
            id,
            `Graph ${id} · ${name}${kind === "resume" ? ", resumed" : ""}`,
          ])}
          onChange={(id) => (store.graphId.value = id)}
        />
      )}
    </nav>
  );
}

/** A part that cannot be drawn says so, and leaves the rest usable. */
export function Contained({ children }: { children: ComponentChildren }) {
  const [error] = useErrorBoundary((thrown) => console.error(thrown));
  return error ? <Empty title="jitlab could not draw this" text={String(error)} /> : children;
}

import { Fragment } from "preact";
import { seconds, sum } from "../../../report/format";
import type { DiskCache, Graph, TimeShare } from "../../../report/types";
import { GraphChip, hue } from "../../parts/controls";
import { Place } from "../../parts/Place";
import { useStore } from "../../store";

const STATES: Record<DiskCache["state"], string> = {
  hit: "cached",
  partial: "partly cached",
  miss: "cache miss",
  bypass: "cache bypassed",
  off: "cache off",
};

export function CompileTimes() {
  const report = useStore().report.value;
  const graphs = report.graphs.filter((graph) => graph.compile_s > 0);
  const phases = [...new Set(graphs.flatMap((graph) => Object.keys(graph.phases)))];
  const longest = Math.max(...graphs.map((graph) => graph.compile_s));
  const slowest = graphs.find((graph) => graph.compile_s === longest);
  if (!slowest) return null;
  return (
    <section class="result">
      <h3>
        Compile time <small>{seconds(sum(graphs.map((graph) => graph.compile_s)))}</small>
      </h3>
      <div class="compile-times">
        {graphs.map((graph) => (
          <div key={graph.id}>
            <GraphChip id={graph.id} />
            <span class="mono">{graph.function}</span>
            <span class="stack" style={{ width: `${(graph.compile_s / longest) * 100}%` }}>
              {Object.entries(graph.phases).map(([phase, time]) => (
                <span
                  key={phase}
                  class="hued"
                  style={{
                    ...hue(phases.indexOf(phase)),
                    flexGrow: (time / graph.compile_s) * 100,
                  }}
                  title={`${phase}: ${seconds(time)}`}
                >
                  <span>{phase}</span>
                </span>
              ))}
            </span>
            <span class="numeric">
              <CacheBadge graph={graph} /> {seconds(graph.compile_s)}
            </span>
          </div>
        ))}
      </div>
      <p class="legend">
        {phases.map((phase, index) => (
          <span key={phase}>
            <span class="swatch hued" style={hue(index)} /> {phase}{" "}
            {seconds(sum(graphs.map((graph) => graph.phases[phase] ?? 0)))}
          </span>
        ))}
      </p>
      <Shares graph={slowest} />
    </section>
  );
}

function CacheBadge({ graph: { cache, cached, precompiled } }: { graph: Graph }) {
  const origin = { "": "", made: "precompiled", loaded: "loaded" }[precompiled];
  const text = origin || (cache ? STATES[cache.state] : cached && STATES.hit);
  const lookups = cache?.lookups.map((each) => `${each.cache}: ${each.state}. ${each.reason}`);
  return text ? (
    <span class="badge" title={lookups?.join("\n")}>
      {text}
    </span>
  ) : null;
}

/** Where the time of the slowest graph went. */
function Shares({ graph }: { graph: Graph }) {
  if (graph.time_by_line.length < 2 && graph.time_by_module.length < 2) return null;
  const figures = (share: TimeShare, repeats: string) => (
    <>
      <span class="muted">{share.repeats > 1 && `${share.repeats} ${repeats}`}</span>
      <span class="numeric">{seconds(share.seconds)}</span>
    </>
  );
  return (
    <>
      <p class="muted">
        The time of <span class="mono">{graph.function}</span>, estimated from its operations and
        kernels:
      </p>
      <div class="time-shares">
        {graph.time_by_module.length > 0 && (
          <div>
            {graph.time_by_module.map((share, index) => (
              <Fragment key={index}>
                <span class="mono">{share.name}</span>
                {figures(share, "repeated blocks")}
              </Fragment>
            ))}
          </div>
        )}
        <div>
          {graph.time_by_line.map((share, index) => (
            <Fragment key={index}>
              <Place location={share.location} />
              {figures(share, "times")}
            </Fragment>
          ))}
        </div>
      </div>
    </>
  );
}

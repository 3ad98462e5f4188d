import type { MeasureRequest } from "../../report/output";
import { Prose } from "../parts/Prose";
import { useStore } from "../store";
import { CompileTimes } from "./timing/CompileTimes";
import { Result } from "./timing/Result";

const MEASURES: Partial<Record<MeasureRequest["measure"], string>> = {
  bench: "Benchmark",
  profile: "Profile",
  check: "Check",
  tune: "Tune",
};

export function Timing() {
  const { sheets } = useStore().content.value;
  return (
    <>
      <MeasureForm />
      <div class="results">
        {sheets.map((sheet, index) => (
          <Result key={sheets.length - index} sheet={sheet} />
        ))}
        {!sheets.length && (
          <section class="result">
            <h3>No run times yet</h3>
            <p class="muted">
              <Prose text="Give a call above, or in a cell: `%jit_bench f(x)` times eager against compiled, and `%jit_profile f(x)` times each kernel." />
            </p>
          </section>
        )}
        <CompileTimes />
      </div>
    </>
  );
}

function MeasureForm() {
  const store = useStore();
  const call = store.setting("timing.call", "");
  const backward = store.setting("timing.backward", false);
  const running = store.setting<string | null>("timing.running", null);
  const error = store.setting("timing.error", "");
  const progress = store.setting("timing.progress", "");
  const ready = store.live.value && store.host.measure;
  const run = async (measure: MeasureRequest["measure"]) => {
    if (!store.host.measure || running.value || !call.value.trim()) return;
    const flag = backward.value && measure !== "check" ? "--backward " : "";
    [running.value, error.value, progress.value] = [measure, "", ""];
    const request = { measure, call: flag + call.value };
    error.value = (await store.host.measure(request, (text) => (progress.value = text))).error;
    running.value = null;
  };
  const example = `${store.report.value.targets[0]?.name ?? "f"}(x)`;
  return (
    <>
      <div class="measure">
        <input
          class="mono"
          aria-label="Call to measure"
          placeholder={
            ready
              ? `A call or a statement, such as ${example}`
              : "Measuring needs the kernel that made this report"
          }
          spellcheck={false}
          disabled={!ready}
          value={call.value}
          onInput={(event) => (call.value = event.currentTarget.value)}
          onKeyDown={(event) => event.key === "Enter" && run("bench")}
        />
        <label>
          <input
            type="checkbox"
            disabled={!ready}
            checked={backward.value}
            onChange={() => (backward.value = !backward.value)}
          />
          with backward
        </label>
        {Object.entries(MEASURES).map(([measure, name]) => (
          <button
            key={measure}
            type="button"
            class={measure === "bench" ? "button primary" : "button"}
            disabled={!ready || !call.value.trim() || running.value !== null}
            onClick={() => run(measure as MeasureRequest["measure"])}
          >
            {running.value === measure ? "Running…" : name}
          </button>
        ))}
      </div>
      {running.value && progress.value && (
        <p class="notice info" role="status">
          <Prose text={progress.value} />
        </p>
      )}
      {error.value && (
        <p class="notice error" role="alert">
          <Prose text={error.value} />
        </p>
      )}
    </>
  );
}

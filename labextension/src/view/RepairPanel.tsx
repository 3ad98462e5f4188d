/** The offer to try fixes, and what came of it. The words are those of `jitlab/widgets/`. */

import type { EditedFile } from "../report/types";
import { CopyButton } from "./parts/controls";
import { useStore } from "./store";
import { Result } from "./tabs/timing/Result";

export function TryFix() {
  const store = useStore();
  const running = store.setting("repair.running", false);
  const error = store.setting("repair.error", "");
  const { measure } = store.host;
  if (!measure || !store.live.value || !store.content.value.can_fix) return null;
  const run = async () => {
    [running.value, error.value] = [true, ""];
    error.value = (await measure({ measure: "fix", call: "" })).error;
    running.value = false;
  };
  return (
    <button
      type="button"
      class="link"
      title="Makes the targets' recorded calls again in private, with each change that may help"
      disabled={running.value}
      onClick={run}
    >
      {running.value ? "Trying…" : "Try a fix"}
    </button>
  );
}

export function RepairPanel() {
  const store = useStore();
  const sheet = store.content.value.repair;
  const repair = store.report.value.repair;
  const error = store.setting("repair.error", "").value;
  if (!sheet && !error) return null;
  return (
    <div class="repair">
      {error && <p role="alert">{error}</p>}
      {repair?.patch && <Actions key={repair.made_at} edited={repair.edited} />}
      {sheet && <Result sheet={sheet} />}
    </div>
  );
}

function Actions({ edited }: { edited: EditedFile[] }) {
  const store = useStore();
  const said = store.setting(`repair.applied ${store.report.value.repair?.made_at}`, "");
  const { applyEdits } = store.host;
  const cells = edited.filter(({ cell }) => cell !== null);
  if (!applyEdits || cells.length < edited.length) {
    return (
      <div class="actions">
        {edited.map(({ file, cell, after }) => (
          <details key={file}>
            <summary>The repaired {cell === null ? file : `In[${cell}]`}</summary>
            <CopyButton text={after} />
            <pre>{after}</pre>
          </details>
        ))}
      </div>
    );
  }
  return (
    <div class="actions">
      <button
        type="button"
        class="button primary"
        onClick={() => (said.value = applyEdits(cells) || "Applied. Run the cell again.")}
      >
        Apply
      </button>
      <span role="status">{said.value}</span>
    </div>
  );
}

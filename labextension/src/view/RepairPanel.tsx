/** The offer to try fixes, and what came of it. The words are those of `jitlab/widgets/`. */

import type { Attempt, EditedFile } from "../report/types";
import { CopyButton } from "./parts/controls";
import { Prose } from "./parts/Prose";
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
  const offers = repair?.attempts.filter((a) => a.outcome === "offered" && a.edited.length) ?? [];
  const actionsOf = (offer: Attempt) => (
    <Actions key={offer.change} plan={`${repair?.made_at} ${offer.change}`} {...offer} isOffer />
  );
  const patches = sheet?.blocks.map((block) => block.type === "Patch" && block.text);
  return (
    <div class="repair">
      {error && <p role="alert">{error}</p>}
      {repair?.patch && <Actions plan={`${repair.made_at}`} edited={repair.edited} />}
      {sheet && (
        <Result
          sheet={sheet}
          underPatch={(text) => offers.filter(({ patch }) => patch === text).map(actionsOf)}
        />
      )}
      {offers.filter(({ patch }) => !patches?.includes(patch)).map(actionsOf)}
    </div>
  );
}

interface Plan {
  /** It tells this plan from the others, and from those of other repairs. */
  plan: string;
  edited: EditedFile[];
  isOffer?: boolean;
}

function Actions({ plan, edited, isOffer }: Plan) {
  const { applier } = useStore().host;
  if (!applier || edited.some(({ cell }) => cell === null)) {
    return (
      <div class="actions">
        {edited.map(({ file, cell, after }) => {
          const name = cell === null ? file : `In[${cell}]`;
          return (
            <details key={file}>
              <summary>{isOffer ? `${name} with this offer` : `The repaired ${name}`}</summary>
              <CopyButton text={after} />
              <pre>{after}</pre>
            </details>
          );
        })}
      </div>
    );
  }
  const state = applier.state.value.plan === plan ? applier.state.value : undefined;
  const press = (event: MouseEvent) => {
    if (event.detail > 1) return; // A double click would undo its own first half.
    if (state?.isApplied) applier.undo();
    else applier.apply(plan, edited);
  };
  // The button has the focus after Apply, so the keys do not reach the cell's editor.
  const undoByKey = (event: KeyboardEvent) => {
    const isUndo = (event.ctrlKey || event.metaKey) && !event.shiftKey && event.key === "z";
    if (!isUndo || !state?.isApplied) return;
    event.preventDefault();
    event.stopPropagation();
    applier.undo();
  };
  return (
    <div class="actions">
      <button
        type="button"
        class={state?.isApplied || isOffer ? "button" : "button primary"}
        onClick={press}
        onKeyDown={undoByKey}
      >
        {state?.isApplied ? "Undo" : isOffer ? "Apply this offer" : "Apply"}
      </button>
      <span role="status">
        <Prose text={state?.said ?? ""} />
      </span>
    </div>
  );
}

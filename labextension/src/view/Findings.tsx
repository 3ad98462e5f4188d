import { count } from "../report/format";
import { Icon } from "./parts/Icon";
import { Place } from "./parts/Place";
import { Prose } from "./parts/Prose";
import { useStore } from "./store";

const SHOWN_AT_FIRST = 3;

export function Findings() {
  const store = useStore();
  const { findings, left_alone } = store.report.value;
  const all = store.setting("findings.all", false);
  const hidden = findings.length - SHOWN_AT_FIRST;
  if (!findings.length && !left_alone.length) return null;
  return (
    <ul class="findings" aria-label="Findings">
      {(all.value ? findings : findings.slice(0, SHOWN_AT_FIRST)).map((finding, index) => (
        <li key={index} class={`finding ${finding.severity}`}>
          <Icon name={finding.severity} label={finding.severity} />
          <button
            type="button"
            title="Show the evidence"
            onClick={() => store.showEvidence(finding.evidence, finding.location)}
          >
            <Prose text={finding.message} />
            {finding.fix && (
              <span class="fix">
                <b>Fix</b> <Prose text={finding.fix} />
              </span>
            )}
          </button>
          <span class="where">
            <Place location={finding.location} />
            <small>{finding.code}</small>
          </span>
        </li>
      ))}
      {hidden > 0 && (
        <li class="aside">
          <button type="button" class="link" onClick={() => (all.value = !all.value)}>
            {all.value ? "Show fewer" : `Show ${count(hidden, "more finding")}`}
          </button>
        </li>
      )}
      {left_alone.length > 0 && (
        <li class="aside">
          Left alone:{" "}
          <Prose
            text={left_alone.map(({ name, reason }) => `\`${name}\` (${reason})`).join(", ")}
          />
        </li>
      )}
    </ul>
  );
}

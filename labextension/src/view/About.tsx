import { STATUS } from "../report/format";
import { Place } from "./parts/Place";
import { Prose } from "./parts/Prose";
import { useStore } from "./store";

const pairs = (values: Record<string, string>, between: string) =>
  Object.entries(values).map((pair) => pair.join(between));

/** What was compiled, with what, and under which settings. */
export function About() {
  const { targets, environment, ranks, divergence, logs } = useStore().report.value;
  return (
    <dl class="about">
      {targets.length > 0 && <dt>Targets</dt>}
      {targets.map(({ name, kind, backend, options, status, location }) => (
        <dd key={name}>
          <code>{name}</code> {[kind, backend, ...pairs(options, "="), STATUS[status]].join(" · ")}{" "}
          <Place location={location} />
        </dd>
      ))}
      <dt>Versions</dt>
      <dd>{pairs(environment.versions, " ").join(" · ") || "not recorded"}</dd>
      {environment.rank !== null && (
        <>
          <dt>Rank</dt>
          <dd>
            {environment.rank}
            {ranks.length > 1 && ` of ${ranks.length}`}
          </dd>
        </>
      )}
      {divergence && <dt>Compile {divergence.index + 1}</dt>}
      {divergence?.groups.map((numbers) => {
        const step = ranks.find((rank) => rank.number === numbers[0])?.compiles[divergence.index];
        return (
          <dd key={numbers[0]}>
            {numbers.length > 1 ? "Ranks" : "Rank"} {numbers.join(", ")}:{" "}
            <Prose text={step ? `\`${step.function}\` ${step.reason}` : "nothing more"} />
          </dd>
        );
      })}
      <dt>Settings</dt>
      {pairs(environment.config, " = ").map((setting) => (
        <dd key={setting}>
          <code>{setting}</code>
        </dd>
      ))}
      {Object.keys(environment.config).length === 0 && (
        <dd>{logs.length ? "a log does not tell which were changed" : "torch's defaults"}</dd>
      )}
    </dl>
  );
}

import { bytes, seconds } from "../../../report/format";
import { kernelKey, kernelsOf } from "../../../report/lookup";
import type { Bench, Check, Profile, ProfileRow, Timing } from "../../../report/types";
import { Bar } from "../../parts/controls";
import { Icon } from "../../parts/Icon";
import { Place } from "../../parts/Place";
import { Prose } from "../../parts/Prose";
import { Table } from "../../parts/Table";
import { useStore } from "../../store";
import { lineNumbers, sourceOf } from "../Kernels";
import { Charts } from "./Charts";

const times = (ratio: number) => `${ratio.toFixed(2)}×`;

function verdictOf({ verdict, speedup, error }: Timing): string {
  return {
    baseline: "",
    faster: `${times(speedup ?? 1)} faster`,
    slower: `${times(1 / (speedup ?? 1))} slower`,
    "no-difference": "no clear difference",
    "ran-eagerly": "ran eagerly",
    failed: `failed: ${error}`,
  }[verdict];
}

function Remarks({ texts }: { texts: string[] }) {
  return texts.map((text) => (
    <p key={text} class="muted">
      <Prose text={text} />
    </p>
  ));
}

export function BenchResult({ bench, index }: { bench: Bench; index: number }) {
  const sides = [bench.baseline, ...Object.values(bench.timings)];
  const slowest = Math.max(...sides.map((side) => side.median_s));
  const setting = [
    bench.device,
    `threads: ${bench.threads}`,
    bench.backward && "with backward",
    bench.interrupted && "interrupted",
  ];
  return (
    <section class="result" aria-label="Benchmark">
      <h3>
        Benchmark of <code>{bench.target}</code>{" "}
        <small>{setting.filter(Boolean).join(" · ")}</small>
      </h3>
      <table>
        <thead>
          <tr>
            <th />
            <th class="numeric">Median call</th>
            <th>Against eager</th>
            <th class="numeric">Speed-up, 95%</th>
            <th class="numeric">Peak memory</th>
            <th class="numeric">Repaid after</th>
          </tr>
        </thead>
        <tbody>
          {sides.map((side) => (
            <tr key={side.name}>
              <th>{side.name}</th>
              <td class="wide">
                {side.median_s > 0 && (
                  <Bar share={side.median_s / slowest}>{seconds(side.median_s)}</Bar>
                )}
              </td>
              <td class={side.verdict}>{verdictOf(side)}</td>
              <td class="numeric">{side.interval?.map(times).join(" to ")}</td>
              <td class="numeric">{side.peak_nbytes !== null && bytes(side.peak_nbytes)}</td>
              <td class="numeric">
                {side.break_even_calls !== null &&
                  `${side.break_even_calls.toLocaleString("en")} calls`}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {sides.flatMap(({ name, reasons }) =>
        reasons.map(({ text, fix, location }) => (
          <p key={name + text}>
            <Prose text={`${sides.length > 2 ? `${name}: ` : ""}${text} ${fix}`} />{" "}
            <Place location={location} />
          </p>
        )),
      )}
      <Remarks texts={[...bench.notes, ...bench.caveats]} />
      <Charts of="bench" index={index} />
    </section>
  );
}

export function ProfileResult({ profile, index }: { profile: Profile; index: number }) {
  const store = useStore();
  const relatives = store.relatives.value;
  const kernels = new Map(
    kernelsOf(store.report.value).map((kernel) => [kernelKey(kernel), kernel]),
  );
  const slowest = Math.max(...profile.rows.map((row) => row.time_s));
  const showCode = (row: ProfileRow) => {
    store.select({ kind: "kernel", key: kernelKey(row) });
    store.tab.value = "kernels";
  };
  return (
    <section class="result" aria-label="Profile">
      <h3>
        Profile of <code>{profile.target}</code>{" "}
        <small>
          {seconds(profile.unprofiled_s)} a call · eager {seconds(profile.eager_s)}
          {profile.backward && " · with backward"}
        </small>
      </h3>
      <div class="profile" style={{ "--rows": profile.rows.length }}>
        <Table
          label="Profile"
          items={profile.rows}
          sortedBy="Time"
          mark={(row) => relatives.mark(kernels.get(kernelKey(row)) ?? "")}
          columns={[
            {
              name: "Where the time goes",
              width: "minmax(0, 3fr)",
              value: (row) => row.name,
              cell: (row) =>
                kernels.has(kernelKey(row)) ? (
                  <button
                    type="button"
                    class="link mono"
                    title="Show its code and source"
                    onClick={() => showCode(row)}
                  >
                    {row.name}
                  </button>
                ) : (
                  <span class="mono">{row.name}</span>
                ),
            },
            { name: "Kind", width: "60px", value: (row) => row.kind },
            { name: "Phase", width: "68px", value: (row) => row.phase },
            {
              name: "From",
              width: "minmax(60px, 1.3fr)",
              value: (row) => {
                const kernel = kernels.get(kernelKey(row));
                return kernel ? sourceOf(store.report.value, kernel) : lineNumbers(row.locations);
              },
            },
            {
              name: "Time",
              width: "minmax(70px, 1.5fr)",
              numeric: true,
              value: (row) => row.time_s,
              cell: (row) => <Bar share={row.time_s / slowest}>{seconds(row.time_s)}</Bar>,
            },
            {
              name: "Share",
              width: "52px",
              numeric: true,
              value: (row) => row.share,
              cell: (row) => `${(row.share * 100).toFixed(1)}%`,
            },
          ]}
        />
      </div>
      <Remarks texts={[...profile.notes, ...profile.caveats]} />
      <Charts of="profile" index={index} />
    </section>
  );
}

export function CheckResult({ check }: { check: Check }) {
  const differences = check.comparisons.filter((each) => each.agreement === "different");
  const [icon, verdict] = !check.calls
    ? (["warning", "could not be made"] as const)
    : check.ok
      ? (["good", "agrees with eager"] as const)
      : (["error", "differs from eager"] as const);
  return (
    <section class={`result ${icon}`} aria-label="Check">
      <h3>
        <Icon name={icon} /> Check of <code>{check.target}</code>: {verdict}
      </h3>
      {differences.map(({ subject, text }) => (
        <p key={subject + text}>
          <code>{subject}</code> <Prose text={text} />
        </p>
      ))}
      {check.culprit && (
        <p>
          <Prose text={`${check.culprit.text} ${check.culprit.fix}`} />{" "}
          <Place location={check.culprit.locations[0]} />
        </p>
      )}
      <Remarks texts={[...check.notes, ...check.caveats]} />
    </section>
  );
}

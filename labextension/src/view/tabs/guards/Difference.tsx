import { diffWordsWithSpace } from "diff";
import { useMemo } from "preact/hooks";
import { shownName, stagesOf } from "../../../report/lookup";
import type { Graph } from "../../../report/types";
import { LINE_HEIGHT } from "../../parts/Code";
import { Empty, Select } from "../../parts/controls";
import { highlighter, widthOf } from "../../parts/highlight";
import { Prose } from "../../parts/Prose";
import { Rows } from "../../parts/Rows";
import { useStore } from "../../store";
import { stageTitle } from "../Pipeline";
import { counterparts, difference, GUARDS, linesOf } from "./lines";

const CHANGES: Record<string, string> = { "+": "added", "-": "removed" };

/** `line`, with the words that `other` lacks marked. */
function changedWords(line: string, other: string) {
  const parts = diffWordsWithSpace(other.slice(1), line.slice(1), { maxEditLength: 200 });
  return parts?.map(
    ({ value, added, removed }, index) =>
      !removed && (added ? <mark key={index}>{value}</mark> : value),
  );
}

/** What changed between two versions of one function. */
export function Difference({ graph }: { graph: Graph }) {
  const store = useStore();
  const report = store.report.value;
  const chosenBase = store.setting<string | null>(`diff.base.${graph.id}`, null);
  const chosenPart = store.setting("diff.part", GUARDS);
  const versions = report.graphs.filter((each) => each.frame === graph.frame);
  const others = versions.filter((each) => each !== graph);
  const nearest = report.recompiles.find((each) => each.graph === graph.id)?.failures[0]?.graph;
  const base =
    others.find(({ id }) => id === (chosenBase.value ?? nearest)) ??
    versions[versions.indexOf(graph) - 1] ??
    others[0];
  const part = stagesOf(graph).has(chosenPart.value) ? chosenPart.value : GUARDS;
  const [older, newer] = versions.filter((each) => each === base || each === graph);

  const { lines, pairs, coloured } = useMemo(() => {
    const lines = older && newer ? difference(linesOf(older, part), linesOf(newer, part)) : [];
    const texts = lines.map((line) => line.slice(1));
    return {
      lines,
      pairs: counterparts(lines),
      coloured: highlighter(texts, part === GUARDS ? "plain" : "python"),
    };
  }, [older, newer, part]);
  if (!base || !older || !newer) {
    const text = `\`${graph.function}\` was compiled once. When a call fails a guard and recompiles it, the two versions can be compared here.`;
    return <Empty title="Only one version" text={text} />;
  }
  const recompile = report.recompiles.find((each) => each.graph === newer.id);
  const cause = recompile?.failures.find((each) => each.graph === older.id);
  return (
    <>
      {cause && (
        <p class="notice">
          Graph {older.id} did not fit the call: <Prose text={cause.text} />.
        </p>
      )}
      {lines.length ? (
        <Rows
          label="Difference"
          class="code diff"
          items={lines}
          height={LINE_HEIGHT}
          width={widthOf(lines, 4)}
          row={(line, index) => (
            <span class={CHANGES[line.charAt(0)]}>
              <b>{line === "@" ? "⋯" : line.charAt(0).replace("-", "−")}</b>
              {(pairs.has(index) &&
                changedWords(line, lines[pairs.get(index) as number] as string)) ||
                coloured(index)}
            </span>
          )}
        />
      ) : cause && part === GUARDS ? (
        <Empty
          title="The guards read the same"
          text="What they compare with is not in their text."
        />
      ) : (
        <Empty title="No difference" text="This part is the same in both versions." />
      )}
      <footer>
        <Select
          label="Part to compare"
          value={part}
          options={[GUARDS, ...stagesOf(graph).keys()].map((name) => [
            name,
            stageTitle(shownName(graph, name)),
          ])}
          onChange={(value) => (chosenPart.value = value)}
        />
        <Select
          label="Version to compare with"
          value={base.id}
          options={others.map(({ id }) => [id, `Against graph ${id}`])}
          onChange={(value) => (chosenBase.value = value)}
        />
        <small class="tools">
          − graph {older.id}, + graph {newer.id}
        </small>
      </footer>
    </>
  );
}

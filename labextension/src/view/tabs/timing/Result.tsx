/** A check, benchmark or profile. Its words and columns are those of `jitlab/widgets/`. */

import { type ComponentChildren, Fragment } from "preact";
import { kernelKey, kernelsOf } from "../../../report/lookup";
import type { Cell, Remark, Sheet, Table } from "../../../report/types";
import { Bar } from "../../parts/controls";
import { Icon } from "../../parts/Icon";
import { Place } from "../../parts/Place";
import { Prose } from "../../parts/Prose";
import { useSorting } from "../../parts/Table";
import { useStore } from "../../store";
import { Chart } from "./Chart";
import { MemoryView } from "./MemoryView";

interface Props {
  sheet: Sheet;
  underPatch?(text: string): ComponentChildren;
}

export function Result({ sheet, underPatch }: Props) {
  const { of, headline, tone, blocks, charts, memory } = sheet;
  const drawn = (block: Sheet["blocks"][number], index: number) => {
    if (block.type === "Remark") {
      const within = block.details.length > 0 && (
        <div class="within">{block.details.map(drawn)}</div>
      );
      const sentence = <Sentence {...block} />;
      if (block.is_folded)
        return (
          <Folded key={index} title={sentence}>
            {within}
          </Folded>
        );
      return (
        <Fragment key={index}>
          {sentence}
          {within}
        </Fragment>
      );
    }
    return (
      <Folded key={index} title={block.folded}>
        {block.type === "Patch" ? (
          <>
            <Lines text={block.text} />
            {underPatch?.(block.text)}
          </>
        ) : block.of_memory && memory ? (
          <MemoryView {...memory} />
        ) : (
          <Figures {...block} />
        )}
      </Folded>
    );
  };
  return (
    <section class={`result ${tone}`} aria-label={of}>
      <h3>
        {tone !== "" && tone !== "muted" && <Icon name={tone} />} <Prose text={headline} />
      </h3>
      {blocks.map(drawn)}
      <div class="charts">
        {charts.map((json, index) => (
          <Chart key={index} json={json} />
        ))}
      </div>
    </section>
  );
}

/** With no title, nothing is folded away. */
function Folded({ title, children }: { title: ComponentChildren; children: ComponentChildren }) {
  if (!title) return <>{children}</>;
  return (
    <details>
      <summary>{title}</summary>
      {children}
    </details>
  );
}

const CHANGES: Record<string, string> = { "+": "added", "-": "removed", "@": "muted" };

function Lines({ text }: { text: string }) {
  return (
    <pre class="patch">
      {text
        .trimEnd()
        .split("\n")
        .map((line, index) => (
          <span key={index} class={CHANGES[line[0] ?? ""]}>
            {line}
          </span>
        ))}
    </pre>
  );
}

function Sentence({ text, tone, fix, location, label }: Remark) {
  return (
    <p class={label ? undefined : tone}>
      {label && <b class={tone}>{label} </b>}
      <Prose text={text} /> <Place location={location} />
      {fix && (
        <span class="fix">
          <b>Fix:</b> <Prose text={fix} />
        </span>
      )}
    </p>
  );
}

function Figures({ header, rows, totals, bars }: Table) {
  const store = useStore();
  const report = store.report.value;
  const kernels = new Map(kernelsOf(report).map((kernel) => [kernelKey(kernel), kernel]));
  const kernelOf = (cell?: Cell) => cell?.kernel && kernels.get(kernelKey(cell.kernel));
  const columns = header.map((name, at) => {
    const numeric = rows.some((row) => row[at]?.value !== null);
    return { name, numeric, value: (row: Cell[]) => row[at]?.[numeric ? "value" : "text"] ?? null };
  });
  const { headings, sorted } = useSorting(header.join(), columns, rows);
  const longest = Math.max(...rows.map((row) => row[header.indexOf(bars)]?.value ?? 0));
  const drawn = (cell: Cell, at: number) => {
    const kernel = kernelOf(cell);
    if (header[at] === bars && cell.value)
      return <Bar share={cell.value / longest}>{cell.text}</Bar>;
    if (!kernel) return cell.text;
    const show = () => {
      store.selectKernel(kernel);
      store.tab.value = "kernels";
    };
    const title = "Show its code and source";
    return (
      <button type="button" class="link mono" title={title} onClick={show}>
        {cell.text}
      </button>
    );
  };
  const align = (at: number) => (columns[at]?.numeric ? "numeric" : undefined);
  return (
    <div class="figures">
      <table>
        <thead>
          <tr>
            {headings.map((heading, at) => (
              <th key={at} class={align(at)}>
                {heading}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {[...sorted, ...totals].map((row, index) => (
            <tr key={index} data-mark={store.relatives.value.mark(kernelOf(row[0]) ?? "")}>
              {row.map((cell, at) => (
                <td key={at} class={align(at)}>
                  {drawn(cell, at)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

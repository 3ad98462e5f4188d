import { amount, bytes, exampleSizes, seconds, sum } from "../../report/format";
import { kernelSource } from "../../report/homes";
import { graphById, kernelsOf, kernelTimes } from "../../report/lookup";
import type { Graph, Kernel, Report } from "../../report/types";
import { KernelBadges, KernelCode, languageName } from "../panes/KernelCode";
import { useShownKernel } from "../panes/KernelPane";
import { SourcePane } from "../panes/SourcePane";
import { Bar, Empty, GraphChip, Name } from "../parts/controls";
import { Pane, Panes } from "../parts/Panes";
import { type Column, Table } from "../parts/Table";
import { useStore } from "../store";
import { NoGraph } from "./NoGraph";

export function Kernels() {
  const store = useStore();
  const [report, graph, relatives] = [store.report.value, store.graph.value, store.relatives.value];
  const kernels = kernelsOf(report);
  const shown = useShownKernel(kernels);
  if (!shown) return graph ? <Empty title="No kernels" text={whyNoKernels(graph)} /> : <NoGraph />;
  const owner = graphById(report, shown.graph);
  return (
    <>
      {owner && exampleSizes(owner) && (
        <p class="notice">
          Graph {owner.id} takes other sizes too. Its bytes and FLOPs are for the call that it was
          compiled in, where <code>{exampleSizes(owner)}</code>.
        </p>
      )}
      <div class="upper" style={{ "--rows": kernels.length }}>
        <Table
          label="Kernels"
          columns={columnsFor(report)}
          items={kernels}
          mark={(kernel) => relatives.mark(kernel)}
          onPick={(kernel) => store.selectKernel(kernel)}
        />
      </div>
      <Panes name="kernels" shares={[0.4, 0.6]}>
        <SourcePane />
        <Pane label="Kernel" heading={<h3 class="mono">{shown.name}</h3>}>
          <KernelCode kernel={shown} />
        </Pane>
      </Panes>
    </>
  );
}

function whyNoKernels(graph: Graph): string {
  if (graph.failed) return "The backend failed on this graph. The findings say why.";
  return (
    `The \`${graph.backend}\` backend reported none for this graph. ` +
    "`%%jit --backend inductor` generates them, and `%jit_triton` previews a GPU's."
  );
}

function columnsFor(report: Report): Column<Kernel>[] {
  const kernels = kernelsOf(report);
  const times = kernelTimes(report);
  const total = sum([...times.values()]);
  const slowest = Math.max(...times.values());
  const columns: (Column<Kernel> | false)[] = [
    {
      name: "Kernel",
      width: "minmax(0, 2.4fr)",
      value: (kernel) => kernel.name,
      cell: (kernel) => (
        <>
          <KernelBadges kernel={kernel} />
          <Name text={kernel.name} />
        </>
      ),
    },
    report.graphs.length > 1 && {
      name: "Graph",
      width: "60px",
      value: (kernel) => report.graphs.findIndex(({ id }) => id === kernel.graph),
      cell: (kernel) => <GraphChip id={kernel.graph} />,
    },
    { name: "Phase", width: "68px", value: (kernel) => kernel.phase },
    { name: "Kind", width: "76px", value: languageName },
    {
      name: "From",
      width: "minmax(60px, 1.6fr)",
      value: (kernel) => kernelSource(graphById(report, kernel.graph), kernel),
    },
    kernels.some((kernel) => kernel.nbytes !== null) && {
      name: "≈ Bytes",
      width: "64px",
      numeric: true,
      value: (kernel) => kernel.nbytes,
      cell: ({ nbytes }) => nbytes !== null && bytes(nbytes),
    },
    kernels.some((kernel) => kernel.flops !== null) && {
      name: "≈ FLOPs",
      width: "66px",
      numeric: true,
      value: (kernel) => kernel.flops,
      cell: ({ flops }) => flops !== null && amount(flops),
    },
    total > 0 && {
      name: "Time",
      width: "minmax(70px, 1fr)",
      numeric: true,
      value: (kernel) => times.get(kernel) ?? null,
      cell: (kernel) => {
        const time = times.get(kernel);
        return time !== undefined && <Bar share={time / slowest}>{seconds(time)}</Bar>;
      },
    },
  ];
  return columns.filter((column) => column !== false);
}

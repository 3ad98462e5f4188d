import { place } from "../../report/format";
import type { Location } from "../../report/types";
import { useStore } from "../store";

/** A location that leads to its line: in the cell's editor if the host can, else in the source pane. */
export function Place({ location }: { location: Location | null | undefined }) {
  const store = useStore();
  if (!location) return null;
  const follow = (event: Event) => {
    event.stopPropagation();
    const cellId = store.report.value.sources[location.file]?.cell_id ?? null;
    if (location.cell !== null && store.host.goTo?.(location, cellId)) return;
    store.tab.value = "pipeline";
    store.selectLine(location);
  };
  return (
    <button type="button" class="link place" onClick={follow}>
      {place(location)}
    </button>
  );
}

import type { ComponentChildren } from "preact";
import { useStore } from "../store";
import { Rows, type RowsProps } from "./Rows";

export interface Column<Item> {
  name: string;
  /** A track of a CSS grid. */
  width: string;
  /** What it sorts by. Numbers come largest first. */
  value(item: Item): string | number | null;
  cell?(item: Item): ComponentChildren;
  numeric?: boolean;
}

type TableProps<Item> = Pick<RowsProps<Item>, "label" | "items" | "mark" | "onPick"> & {
  columns: Column<Item>[];
  sortedBy?: string;
};

const collator = new Intl.Collator("en", { numeric: true });

/** Rows under headings that sort them. */
export function Table<Item>({ columns, sortedBy, items, ...rows }: TableProps<Item>) {
  const order = useStore().setting(`${rows.label}.order`, { by: sortedBy, reversed: false });
  const { by, reversed } = order.value;
  const key = columns.find((column) => column.name === by);
  const compare = (a: Item, b: Item) => {
    const [left, right] = [key?.value(a), key?.value(b)];
    const sign = key?.numeric
      ? Number(right ?? -1) - Number(left ?? -1)
      : collator.compare(String(left ?? ""), String(right ?? ""));
    return reversed ? -sign : sign;
  };
  const align = (column: Column<Item>) => (column.numeric ? "numeric" : undefined);
  return (
    <div class="table" style={{ "--columns": columns.map((column) => column.width).join(" ") }}>
      <div class="headings">
        {columns.map((column) => (
          <button
            key={column.name}
            type="button"
            class={align(column)}
            aria-pressed={column === key}
            title={`Sort by ${column.name.toLowerCase()}`}
            onClick={() =>
              (order.value = { by: column.name, reversed: column === key && !reversed })
            }
          >
            {column.name}
            {column === key && (Boolean(column.numeric) === reversed ? " ↑" : " ↓")}
          </button>
        ))}
      </div>
      <Rows
        {...rows}
        items={key ? items.toSorted(compare) : items}
        height={26}
        row={(item) =>
          columns.map((column) => (
            <span key={column.name} class={align(column)}>
              {(column.cell ?? column.value)(item)}
            </span>
          ))
        }
      />
    </div>
  );
}

import type { Signal } from "@preact/signals";
import { type ComponentChildren, createContext, Fragment, type VNode } from "preact";
import { useContext, useRef } from "preact/hooks";
import { useStore } from "../store";
import { IconButton } from "./controls";

const Slot = createContext<{ index: number; alone: Signal<number | null> } | null>(null);
const NARROWEST = 0.12;

/** Panes side by side, in the proportions `shares`. `name` is also their class in the style sheet. */
export function Panes(props: { name: string; shares: number[]; children: (VNode | false)[] }) {
  const store = useStore();
  const shares = store.setting(`${props.name}.shares`, props.shares);
  const alone = store.setting<number | null>(`${props.name}.alone`, null);
  const row = useRef<HTMLDivElement>(null);

  const move = (divider: number, pixels: number) => {
    const [before = 0, after = 0] = shares.value.slice(divider - 1);
    const wanted = pixels / (row.current?.clientWidth ?? 1);
    const step = Math.min(Math.max(wanted, NARROWEST - before), after - NARROWEST);
    shares.value = shares.value.with(divider - 1, before + step).with(divider, after - step);
  };
  const columns = shares.value.map((share) => `minmax(0, ${share * 100}fr)`).join(" 1px ");
  return (
    <div
      ref={row}
      class={alone.value === null ? `panes ${props.name}` : "panes alone"}
      style={{ "--columns": columns }}
    >
      {props.children.filter(Boolean).map((pane, index) => (
        <Fragment key={index}>
          {index > 0 && alone.value === null && (
            <Divider share={shares.value[index - 1] ?? 0} onMove={(by) => move(index, by)} />
          )}
          {(alone.value ?? index) === index && (
            <Slot.Provider value={{ index, alone }}>{pane}</Slot.Provider>
          )}
        </Fragment>
      ))}
    </div>
  );
}

function Divider({ share, onMove }: { share: number; onMove(pixels: number): void }) {
  return (
    <hr
      class="divider"
      tabIndex={0}
      aria-label="Resize the panes"
      aria-orientation="vertical"
      aria-valuenow={Math.round(share * 100)}
      onPointerDown={(event) => event.currentTarget.setPointerCapture(event.pointerId)}
      onPointerMove={({ currentTarget, pointerId, clientX }) => {
        if (!currentTarget.hasPointerCapture(pointerId)) return;
        onMove(clientX - currentTarget.getBoundingClientRect().x);
      }}
      onKeyDown={(event) => onMove({ ArrowLeft: -24, ArrowRight: 24 }[event.key] ?? 0)}
    />
  );
}

export function Pane(props: {
  label: string;
  /** Takes the place of the label in the header. */
  heading?: ComponentChildren;
  tools?: ComponentChildren;
  children: ComponentChildren;
}) {
  const slot = useContext(Slot);
  const isAlone = slot?.alone.value === slot?.index;
  return (
    <section class="pane" aria-label={props.label}>
      <header>
        {props.heading ?? <h3>{props.label}</h3>}
        <span class="tools">{props.tools}</span>
        {slot && (
          <IconButton
            icon={isAlone ? "shrink" : "grow"}
            label={isAlone ? "Show all panes" : "Show only this pane"}
            onClick={() => (slot.alone.value = isAlone ? null : slot.index)}
          />
        )}
      </header>
      {props.children}
    </section>
  );
}

import { type Signal, useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useStore } from "../store";
import { Icon, type IconName } from "./Icon";
import { Prose } from "./Prose";

interface ChoiceProps<Value extends string> {
  label: string;
  value: Value;
  options: [value: Value, text: string][];
  onChange(value: Value): void;
}

export function Select<Value extends string>(props: ChoiceProps<Value>) {
  const current = props.options.find(([value]) => value === props.value);
  // A native menu is as wide as its longest option, so it lies unseen over the chosen one's text.
  return (
    <span class="select" title={props.label}>
      <span aria-hidden>{current?.[1].trim()}</span>
      <Icon name="down" />
      <select
        aria-label={props.label}
        value={props.value}
        onChange={(event) => props.onChange(event.currentTarget.value as Value)}
      >
        {props.options.map(([value, text]) => (
          <option key={value} value={value}>
            {text}
          </option>
        ))}
      </select>
    </span>
  );
}

export function Segmented<Value extends string>(props: ChoiceProps<Value>) {
  return (
    <span class="segmented" role="toolbar" aria-label={props.label} onKeyDown={stepFocus}>
      {props.options.map(([value, text]) => (
        <button
          key={value}
          type="button"
          aria-pressed={value === props.value}
          tabIndex={value === props.value ? 0 : -1}
          onClick={() => props.onChange(value)}
        >
          {text}
        </button>
      ))}
    </span>
  );
}

/** In a row of buttons, the left and right arrows press the neighbour. */
export function stepFocus(event: KeyboardEvent) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const buttons = [...(event.currentTarget as HTMLElement).querySelectorAll("button")];
  const next = buttons.at(
    (buttons.indexOf(event.target as HTMLButtonElement) + step) % buttons.length,
  );
  next?.focus();
  next?.click();
}

export function IconButton(props: {
  icon: IconName;
  label: string;
  pressed?: boolean;
  onClick(): void;
}) {
  return (
    <button
      type="button"
      class="icon-button"
      title={props.label}
      aria-label={props.label}
      aria-pressed={props.pressed}
      onClick={() => props.onClick()}
    >
      <Icon name={props.icon} />
    </button>
  );
}

export function CopyButton({ text }: { text: string }) {
  const copied = useSignal<string | null>(null);
  const copy = async () => {
    await navigator.clipboard.writeText(text);
    copied.value = text;
  };
  // Browsers keep the clipboard from pages that are served over plain HTTP.
  if (!navigator.clipboard) return null;
  const done = copied.value === text;
  return (
    <IconButton icon={done ? "good" : "copy"} label={done ? "Copied" : "Copy"} onClick={copy} />
  );
}

export function Search(props: {
  label: string;
  query: Signal<string>;
  onEnter?(): void;
  children?: ComponentChildren;
}) {
  return (
    <label class="search">
      <Icon name="search" />
      <input
        aria-label={props.label}
        placeholder={props.label}
        spellcheck={false}
        value={props.query.value}
        onInput={(event) => (props.query.value = event.currentTarget.value)}
        onKeyDown={(event) => event.key === "Enter" && props.onEnter?.()}
      />
      {props.children}
    </label>
  );
}

/** Stands where there is nothing to show, and says how to change that. */
export function Empty(props: { title: string; text: string; children?: ComponentChildren }) {
  return (
    <div class="empty">
      <h3>{props.title}</h3>
      <p>
        <Prose text={props.text} />
      </p>
      {props.children}
    </div>
  );
}

const TELLING_END = 14;
const HUES = [255, 155, 305, 65, 200, 350, 115, 25];

/** The style that gives a `.hued` element the colour for a number. */
export const hue = (index: number) => ({ "--hue": HUES[index % HUES.length] as number });

/** A graph goes by torch's compile id, here as in findings, in `--graph` and in torch's own logs. */
export function GraphChip({ id, title }: { id: string | null; title?: string }) {
  const index = useStore().report.value.graphs.findIndex((graph) => graph.id === id);
  if (index < 0) return null;
  return (
    <span class="graph-chip hued" style={hue(index)} title={title ?? `Graph ${id}`}>
      {id}
    </span>
  );
}

/** A name that loses its middle where it does not fit, since its end tells it from its neighbours. */
export function Name({ text }: { text: string }) {
  const indexed = text.search(/\w+\[\d+\]/);
  const cut = indexed < 0 ? Math.max(0, text.length - TELLING_END) : indexed;
  return (
    <span class="name mono" title={text}>
      <span>{text.slice(0, cut)}</span>
      <span class="tail">
        <bdi>{text.slice(cut)}</bdi>
      </span>
    </span>
  );
}

/** A value, over a bar that shows its share. */
export function Bar({ share, children }: { share: number; children: ComponentChildren }) {
  return (
    <span class="bar" style={{ "--share": `${share * 100}%` }}>
      {children}
    </span>
  );
}

import { useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useEffect, useMemo, useRef } from "preact/hooks";
import { count, opName } from "../../report/format";
import { isInput, isWithin, modulesOf } from "../../report/lookup";
import type { Mark } from "../../report/relatives";
import type { Node } from "../../report/types";
import { Empty } from "../parts/controls";
import { useStore } from "../store";
import type { Box, Folded } from "./fold";
import { curve, type Layout, type LayoutRequest, layOut, type Rect } from "./layout";
import type { Paint, Painter } from "./paint";
import { Viewport } from "./Viewport";

/** The diagram's text is monospaced, so its widths need no measuring. */
const CHARACTER = 7.25;
const SMALL_CHARACTER = 6.05;
const LONGEST_TEXT = 28;

interface Props {
  label: string;
  folded: Folded;
  paint: Painter;
  found: ReadonlySet<Node>;
  onPick(node: Node): void;
  onToggle(module: string): void;
  tools: ComponentChildren;
}

const clip = (text: string) =>
  text.length > LONGEST_TEXT ? `…${text.slice(1 - LONGEST_TEXT)}` : text;

/** A path as seen from inside the module `parent`. */
const relative = (path: string, parent: string) =>
  parent && path.startsWith(`${parent}.`) ? path.slice(parent.length + 1) : path;

function textsOf(box: Box, classes: Map<string, string>): string[] {
  if (!box.module) return [clip(relative(opName(box.nodes[0] as Node), box.parent))];
  const about = [classes.get(box.module), count(box.nodes.length, "node")];
  return [`▸ ${clip(relative(box.module, box.parent))}`, about.filter(Boolean).join(" · ")];
}

function requestFor(
  { boxes, frames, arrows }: Folded,
  classes: Map<string, string>,
): LayoutRequest {
  return {
    frames: [...frames].map(([id, parent]) => ({ id, parent })),
    boxes: boxes.map((box) => {
      const [name = "", about = ""] = textsOf(box, classes);
      const text = Math.max(name.length * CHARACTER, about.length * SMALL_CHARACTER, 24);
      return { id: box.id, parent: box.parent, width: text + 20, height: box.module ? 40 : 24 };
    }),
    arrows: arrows.map(({ from, to, label }) => ({
      from,
      to,
      width: label.length * SMALL_CHARACTER,
    })),
  };
}

export function Diagram({ folded: wanted, paint, found, onPick, onToggle, ...props }: Props) {
  const store = useStore();
  const [relatives, selection] = [store.relatives.value, store.selection.value];
  const classes = modulesOf(store.report.value);

  // A live update makes new objects of the same graph. Its layout is kept, and so is the scroll.
  const request = useMemo(() => JSON.stringify(requestFor(wanted, classes)), [wanted]);
  const done = useSignal<{ request: string; folded: Folded; layout: Layout } | Error | null>(null);
  const toggled = useRef<string | null>(null);
  useEffect(() => {
    let current = true;
    const finish = (result: typeof done.value) => {
      if (current) done.value = result;
    };
    layOut(JSON.parse(request)).then(
      (layout) => finish({ request, folded: wanted, layout }),
      finish,
    );
    return () => {
      current = false;
    };
  }, [request]);

  if (done.value instanceof Error) {
    const text = `The List view has all of its nodes. (${done.value.message})`;
    return <Empty title="This graph could not be laid out" text={text} />;
  }
  if (!done.value) return <div class="diagram" aria-busy="true" />;
  const { layout } = done.value;
  const { boxes, arrows, frames } = done.value.request === request ? wanted : done.value.folded;
  const rectOf = (id: string) => layout.rects[id] as Rect;

  const isSelectedModule = (path?: string) =>
    selection?.kind === "module" && selection.path === path;
  const markOf = ({ nodes, module }: Box): Mark => {
    if (!module) return relatives.mark(nodes[0] as Node);
    if (isSelectedModule(module)) return "selected";
    return nodes.some((node) => relatives.mark(node)) ? "related" : undefined;
  };
  const marks = new Map(boxes.map((box) => [box.id, markOf(box)]));
  const selected = boxes.find((box) => marks.get(box.id) === "selected");
  const toggle = (module: string) => {
    toggled.current = module;
    onToggle(module);
  };
  const pick = (box?: Box) => {
    if (box?.module) store.select({ kind: "module", path: box.module });
    else if (box) onPick(box.nodes[0] as Node);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const inside = (box: Box) =>
      selection?.kind === "module" && isWithin(box.parent, selection.path);
    const at = selected ? boxes.indexOf(selected) : -1;
    const action = {
      ArrowDown: () => pick((!selected && boxes.find(inside)) || boxes[at + 1]),
      ArrowUp: () => pick(boxes[at - 1]),
      ArrowRight: () => selected?.module && toggle(selected.module),
      Enter: () => selected?.module && toggle(selected.module),
      ArrowLeft: () => {
        if (!selected?.parent) return;
        store.select({ kind: "module", path: selected.parent });
        toggle(selected.parent);
      },
    }[event.key];
    if (action) event.preventDefault();
    action?.();
  };

  const justToggled = done.value.request === request ? toggled.current : null;
  const marked = selected ? [selected] : boxes.filter((box) => marks.get(box.id));
  const topmost = boxes.reduce((a, b) => (rectOf(b.id).y < rectOf(a.id).y ? b : a));
  const targets = (marked.length ? marked : selection ? [] : [topmost]).map(({ id }) => rectOf(id));
  const unfolded =
    justToggled && (layout.rects[justToggled] ?? layout.rects[`module ${justToggled}`]);
  if (justToggled) toggled.current = null;

  return (
    <Viewport
      {...props}
      width={layout.width}
      height={layout.height}
      targets={unfolded ? [{ ...unfolded, height: Math.min(unfolded.height, 240) }] : targets}
      cue={[layout, selection ?? "none"]}
      onKeyDown={onKeyDown}
    >
      {[...frames.keys()].map((module) => (
        <rect key={module} class="frame" rx={8} {...rectOf(module)} />
      ))}
      {arrows.map(({ from, to }, index) => (
        <Arrow
          key={`${from} ${to}`}
          points={layout.paths[index]?.points ?? []}
          ends={[rectOf(from), rectOf(to)]}
          lit={
            selected ? [from, to].includes(selected.id) : Boolean(marks.get(from) && marks.get(to))
          }
        />
      ))}
      {arrows.map(
        ({ from, to, label }, index) =>
          label && (
            <text key={`${from} ${to}`} class="shape" {...layout.paths[index]?.label}>
              {label}
            </text>
          ),
      )}
      {[...frames].map(([module, parent]) => (
        // biome-ignore lint/a11y: the viewport has the focus, and its left arrow folds
        <text
          key={module}
          class="frame-name"
          x={rectOf(module).x + 8}
          y={rectOf(module).y}
          onClick={() => toggle(module)}
        >
          <title>{`Fold ${module}`}</title>
          {`▾ ${relative(module, parent)}`}
        </text>
      ))}
      {boxes.map((box) => (
        <BoxShape
          key={box.id}
          box={box}
          rect={rectOf(box.id)}
          texts={textsOf(box, classes)}
          paint={paint(box.nodes)}
          mark={marks.get(box.id)}
          found={box.nodes.some((node) => found.has(node))}
          onClick={() => (box.module ? toggle(box.module) : pick(box))}
        />
      ))}
    </Viewport>
  );
}

function Arrow(props: { points: Layout["paths"][0]["points"]; ends: [Rect, Rect]; lit: boolean }) {
  const inner = props.points.slice(1, -1);
  // dagre aims at a box's centre from any side. Leaving and entering vertically reads better.
  const port = ({ x, y, width, height }: Rect, towards = { x, y }) => ({
    x: Math.min(
      Math.max(towards.x, x + Math.min(12, width / 2)),
      x + width - Math.min(12, width / 2),
    ),
    y: towards.y > y ? y + height : y,
  });
  const [start, tip] = [port(props.ends[0], inner[0]), port(props.ends[1], inner.at(-1))];
  const back = tip.y === props.ends[1].y ? -5 : 5;
  return (
    <g class={props.lit ? "arrow lit" : "arrow"}>
      <path d={curve([start, ...inner, { x: tip.x, y: tip.y + back }])} />
      <path class="head" d={`M${tip.x} ${tip.y}l-3 ${back}h6z`} />
    </g>
  );
}

function BoxShape(props: {
  box: Box;
  rect: Rect;
  texts: string[];
  paint: Paint;
  mark: Mark;
  found: boolean;
  onClick(): void;
}) {
  const { box, paint, texts } = props;
  const { x, y, width, height } = props.rect;
  const node = box.nodes[0] as Node;
  const kind = box.module ? "module" : isInput(node) || node.op === "output" ? "port" : "operation";
  const tagWidth = (paint.tag?.length ?? 0) * 5.45 + 8;
  return (
    <g
      class={`box ${kind} ${paint.class ?? ""} ${props.found ? "found" : ""}`}
      style={paint.style}
      transform={`translate(${x} ${y})`}
      role="option"
      aria-label={box.module ?? node.name}
      aria-selected={props.mark === "selected"}
      data-mark={props.mark}
      onClick={props.onClick}
    >
      <title>{box.module ? `Unfold ${box.module}` : `${node.name} = ${node.target}`}</title>
      <rect
        class="halo"
        x={-3}
        y={-3}
        width={width + 6}
        height={height + 6}
        rx={kind === "port" ? 15 : 8}
      />
      <rect class="body" width={width} height={height} rx={kind === "port" ? 12 : 5} />
      <text x={width / 2} y={box.module ? 14 : 12}>
        {texts[0]}
      </text>
      {box.module && (
        <text class="subtitle" x={width / 2} y={29}>
          {texts[1]}
        </text>
      )}
      {paint.tag && (
        <g class="tag" transform={`translate(${Math.max(width / 2 + 6, width + 6 - tagWidth)} -8)`}>
          <rect width={tagWidth} height={12} rx={6} />
          <text x={tagWidth / 2} y={6}>
            {paint.tag}
          </text>
        </g>
      )}
    </g>
  );
}

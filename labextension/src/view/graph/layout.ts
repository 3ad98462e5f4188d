import workerCode from "./layout.worker.ts?inline";

export interface Point {
  x: number;
  y: number;
}

export interface Rect extends Point {
  width: number;
  height: number;
}

export interface LayoutRequest {
  boxes: { id: string; parent: string; width: number; height: number }[];
  frames: { id: string; parent: string }[];
  /** `width` is that of the label. */
  arrows: { from: string; to: string; width: number }[];
}

export interface Layout {
  width: number;
  height: number;
  /** Of boxes and frames, by id. */
  rects: Record<string, Rect>;
  /** In the order of the request's arrows. */
  paths: { points: Point[]; label: Point }[];
}

let worker: Worker | undefined;

export function layOut(request: LayoutRequest): Promise<Layout> {
  worker ??= new Worker(URL.createObjectURL(new Blob([workerCode], { type: "text/javascript" })));
  const { port1, port2 } = new MessageChannel();
  worker.postMessage(request, [port2]);
  return new Promise((resolve, reject) => {
    port1.onmessage = ({ data }: MessageEvent<Layout | string>) => {
      port1.close();
      if (typeof data === "string") reject(new Error(data));
      else resolve(data);
    };
  });
}

/** An SVG path through `points` that passes each of them vertically. */
export function curve(points: Point[]): string {
  return points
    .map(({ x, y }, index) => {
      const last = points[index - 1];
      if (!last) return `M${x} ${y}`;
      const middle = (last.y + y) / 2;
      return `C${last.x} ${middle} ${x} ${middle} ${x} ${y}`;
    })
    .join("");
}

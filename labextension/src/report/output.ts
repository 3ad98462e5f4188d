/** The contract with `jitlab/widgets/inspector.py`. */

import type { EditedFile } from "./types";

export const MIME_TYPE = "application/vnd.jitlab.report+json";

/** The widget's traits. */
export interface Traits {
  bundle: string;
  /** The forms of the report that a notebook stores, by MIME type. */
  output: Record<string, unknown>;
  /** The packed report, when it is too large to be part of `output`. */
  overflow: string;
  live: boolean;
}

/** The packed report with the numbers that `output` hides. As a message, it is never stored. */
export interface Whole {
  whole: string;
}

export const ASK_FOR_WHOLE = { show: "whole" };

export interface MeasureRequest {
  measure: "bench" | "profile" | "check" | "tune" | "fix";
  call: string;
}

/** `merge` carries an edit over to a cell's `present` text. `load` makes edits in the live code. */
export type Request =
  MeasureRequest | { merge: EditedFile; present: string } | { load: EditedFile[] };

export interface Reply {
  /** That of its request. */
  id: string;
  text: string;
  /** Empty on success. */
  error: string;
}

/** What a request is doing, while it runs. */
export interface Progress {
  id: string;
  progress: string;
}

export type OnProgress = (text: string) => void;

/** The requests to one widget that await their replies. */
export class Requests {
  private readonly waiting = new Map<string, (message: Reply | Progress) => void>();

  ask(
    request: Request,
    send: (message: Request & { id: string }) => void,
    onProgress?: OnProgress,
  ): Promise<Reply> {
    // Every page that shows the notebook hears every reply, so a counter would not do.
    const id = Math.random().toString(36);
    return new Promise((resolve) => {
      this.waiting.set(id, (message) => {
        if ("progress" in message) return onProgress?.(message.progress);
        this.waiting.delete(id);
        resolve(message);
      });
      send({ ...request, id });
    });
  }

  answer(message: Reply | Progress) {
    this.waiting.get(message.id)?.(message);
  }

  fail(error: string) {
    for (const id of this.waiting.keys()) this.answer({ id, text: "", error });
  }
}

/** The contract with `jitlab/widgets/inspector.py`. */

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

export interface MeasureReply {
  /** Empty on success. */
  error: string;
}

/** From JSON, which leaves out every field that is at its default, to whole objects. */

import { gunzip } from "./gzip";
import schema from "./schema.json";
import type { Content, Report, Snapshot } from "./types";

interface Schema {
  type?: string;
  enum?: unknown[];
  $ref?: string;
  anyOf?: Schema[];
  items?: Schema | boolean;
  additionalProperties?: Schema;
  properties?: Record<string, Schema>;
  default?: unknown;
}

const definitions: Record<string, Schema> = schema.$defs;

function complete(value: unknown, type: Schema): unknown {
  if (value === null || typeof value !== "object") return value;
  const { $ref, anyOf, items, additionalProperties, properties } = type;
  if ($ref) return complete(value, definitions[$ref.slice("#/$defs/".length)] ?? {});
  if (anyOf) return anyOf.reduce<unknown>(complete, value);
  if (Array.isArray(value)) {
    return typeof items === "object" ? value.map((item) => complete(item, items)) : value;
  }
  if (additionalProperties) {
    const entries = Object.entries(value);
    return Object.fromEntries(
      entries.map(([k, item]) => [k, complete(item, additionalProperties)]),
    );
  }
  const whole: Record<string, unknown> = { ...value };
  for (const name in properties) {
    const field = properties[name] as Schema;
    if (name in whole) whole[name] = complete(whole[name], field);
    else whole[name] = "default" in field ? field.default : complete({}, field);
  }
  return whole;
}

export function readSnapshot(json: unknown): Snapshot {
  return complete(json, schema.$defs.Snapshot) as Snapshot;
}

export function readReport(json: unknown): Report {
  return complete(json, schema.$defs.Report) as Report;
}

export async function unpack(packed: string): Promise<Content> {
  const binary = atob(packed);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  return complete(JSON.parse(await gunzip(bytes)), schema.$defs.Content) as Content;
}

// Writes the report's TypeScript types from the schema that Python's data model gives.
import { readFile, writeFile } from "node:fs/promises";
import { compile } from "json-schema-to-typescript";

const { $defs } = JSON.parse(await readFile("src/report/schema.json", "utf8"));
for (const definition of Object.values($defs)) {
  // `read.ts` fills in the defaults, so the view never meets a missing field.
  definition.required = Object.keys(definition.properties);
}
const options = { additionalProperties: false, unreachableDefinitions: true };
await writeFile("src/report/types.ts", await compile({ type: "object", $defs }, "Schema", options));

// Bundles the one view three ways: for the widget, for the HTML export and for JupyterLab.
import { readdir, readFile, rm, writeFile } from "node:fs/promises";
import { resolve } from "node:path";
import { build } from "esbuild";

const BUNDLES = "../jitlab/widgets/bundles";
const packages = new Set();

/** Runs esbuild, and notes which packages went in. */
async function bundle(options) {
  const common = { bundle: true, format: "esm", target: "es2022", logLevel: "warning" };
  const result = await build({ ...common, metafile: true, ...options });
  for (const input of Object.keys(result.metafile.inputs)) {
    const folder = /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(input);
    if (folder) packages.add(folder[0]);
  }
  return result;
}

async function licenceOf(folder) {
  const file = (await readdir(folder)).find((name) => /^licen[cs]e/i.test(name));
  const name = folder.replace(/.*node_modules\//, "");
  return `${name}\n\n${await readFile(`${folder}/${file}`, "utf8")}`;
}

/** `import text from "./file?inline"` gives that file, bundled, as a string. */
const inline = {
  name: "inline",
  setup(builder) {
    builder.onResolve({ filter: /\?inline$/ }, ({ path, resolveDir }) => ({
      path: resolve(resolveDir, path.replace("?inline", "")),
      namespace: "inline",
    }));
    builder.onLoad({ filter: /./, namespace: "inline" }, async ({ path }) => {
      const options = { entryPoints: [path], format: "iife", minify: true, write: false };
      const { outputFiles } = await bundle(options);
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

await rm("lib", { recursive: true, force: true });
await Promise.all([
  bundle({
    entryPoints: {
      view: "src/view/index.tsx",
      widget: "src/mounts/widget.ts",
      page: "src/mounts/page.ts",
    },
    outdir: BUNDLES,
    minify: true,
    plugins: [inline],
  }),
  bundle({
    entryPoints: ["src/lab/index.ts"],
    outdir: "lib",
    splitting: true,
    external: ["@jupyterlab/*", "@lumino/*", "@codemirror/*"],
    plugins: [inline],
  }),
]);
const licences = await Promise.all([...packages].sort().map(licenceOf));
await writeFile(`${BUNDLES}/LICENSES.txt`, licences.join(`\n${"-".repeat(80)}\n`));

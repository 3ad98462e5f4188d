// Bundles the one view three ways: for the widget, for the HTML export and for JupyterLab.
import { rm } from "node:fs/promises";
import { resolve } from "node:path";
import { build } from "esbuild";

const common = { bundle: true, format: "esm", target: "es2022", logLevel: "warning" };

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
      const { outputFiles } = await build({ ...common, ...options });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

await rm("lib", { recursive: true, force: true });
await Promise.all([
  build({
    ...common,
    entryPoints: {
      view: "src/view/index.tsx",
      widget: "src/mounts/widget.ts",
      page: "src/mounts/page.ts",
    },
    outdir: "../jitlab/widgets/bundles",
    minify: true,
    plugins: [inline],
  }),
  build({
    ...common,
    entryPoints: ["src/lab/index.ts"],
    outdir: "lib",
    splitting: true,
    external: ["@jupyterlab/*", "@lumino/*", "@codemirror/*"],
    plugins: [inline],
  }),
]);

/** The anywidget mount. Every inspector carries this file, so it only fetches the shared view. */

import type { Render } from "@anywidget/types";
import { gunzip } from "../report/gzip";
import {
  ASK_FOR_WHOLE,
  MIME_TYPE,
  type Progress,
  type Reply,
  Requests,
  type Traits,
  type Whole,
} from "../report/output";

type ViewModule = typeof import("../view");

/** By the id of the widget that carries the code. Each inspector is a module of its own. */
const page = globalThis as { jitlabViews?: Record<string, Promise<ViewModule>> };

async function load(code: DataView<ArrayBuffer>): Promise<ViewModule> {
  const url = URL.createObjectURL(new Blob([await gunzip(code)], { type: "text/javascript" }));
  return import(url).finally(() => URL.revokeObjectURL(url));
}

const render: Render<Traits> = async ({ model, el, host }) => {
  const id = model.get("bundle");
  const bundle = await host.getModel<{ code: DataView<ArrayBuffer> }>(id);
  page.jitlabViews ??= {};
  page.jitlabViews[id] ??= load(bundle.get("code"));
  const { View } = await page.jitlabViews[id];

  const requests = new Requests();
  let whole = "";
  const view = new View(el, {
    measure: (request, onProgress) =>
      requests.ask(request, (message) => model.send(message), onProgress),
  });
  const show = () => {
    view.store.live.value = model.get("live");
    return view.showSnapshot(model.get("output")[MIME_TYPE], model.get("overflow"), whole);
  };
  model.on("change:output", () => {
    whole = "";
  });
  model.on("msg:custom", (message: Reply | Progress | Whole) => {
    if (!("whole" in message)) return requests.answer(message);
    whole = message.whole;
    show();
  });
  model.send(ASK_FOR_WHOLE);
  for (const trait of ["output", "overflow", "live"]) model.on(`change:${trait}`, show);
  await show();
  return () => view.dispose();
};

export default { render };

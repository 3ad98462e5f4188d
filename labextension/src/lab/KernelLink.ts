/**
 * Follows the inspector widgets of one notebook's kernel by reading their comm messages.
 *
 * The extension draws outputs itself, so they appear with no kernel and never wait for
 * ipywidgets' manager. This is how they still hear of updates.
 */

import type { ISessionContext } from "@jupyterlab/apputils";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import type { JSONObject } from "@lumino/coreutils";
import { signal } from "@preact/signals";
import {
  ASK_FOR_WHOLE,
  type OnProgress,
  type Progress,
  type Reply,
  type Request,
  Requests,
  type Traits,
  type Whole,
} from "../report/output";

const INSPECTOR = "jitlab.widgets.inspector.Inspector";
const GONE = "The inspector was closed, or its kernel stopped.";

interface WidgetMessage {
  method?: string;
  state?: Partial<Traits> & { _anywidget_id?: string };
  content?: Reply | Progress | Whole;
}

export class KernelLink {
  /** The traits of each inspector that lives in the kernel, by widget id. */
  readonly widgets = signal<ReadonlyMap<string, Partial<Traits & Whole>>>(new Map());
  private readonly requests = new Map<string, Requests>();

  constructor(
    private readonly session: ISessionContext,
    private readonly onOutput: (widget: string, output: Traits["output"]) => void,
  ) {
    session.iopubMessage.connect((_, message) => this.receive(message));
    session.kernelChanged.connect(() => this.forgetAll());
    session.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "dead"].includes(status)) this.forgetAll();
    });
  }

  /** After a page reload, ask those of these widgets that still live for what was missed. */
  async resume(ids: string[]) {
    const kernel = this.session.session?.kernel;
    if (!kernel || !ids.length) return;
    const { content } = await kernel.requestCommInfo({ target_name: "jupyter.widget" });
    if (content.status !== "ok") return;
    for (const id of ids.filter((each) => each in content.comms)) {
      send(kernel, id, { method: "request_state" });
      send(kernel, id, { method: "custom", content: ASK_FOR_WHOLE });
    }
  }

  async ask(id: string, request: Request, onProgress?: OnProgress): Promise<Reply> {
    const kernel = this.session.session?.kernel;
    if (!kernel || !this.widgets.peek().has(id)) return { id: "", text: "", error: GONE };
    const requests = this.requests.get(id) ?? new Requests();
    this.requests.set(id, requests);
    return requests.ask(
      request,
      (content) =>
        send(kernel, id, { method: "custom", content: content as unknown as JSONObject }),
      onProgress,
    );
  }

  private receive({ header, content }: KernelMessage.IMessage) {
    if (!header.msg_type.startsWith("comm_")) return;
    const { comm_id: id, data } = content as { comm_id: string; data?: WidgetMessage };
    const known = this.widgets.value.get(id);
    if (!known && data?.state?._anywidget_id !== INSPECTOR) return;
    if (header.msg_type === "comm_close") {
      this.forget(id);
    } else if (data?.state) {
      const whole = data.state.output ? "" : known?.whole;
      this.widgets.value = new Map(this.widgets.value).set(id, { ...known, ...data.state, whole });
      if (data.state.output) this.onOutput(id, data.state.output);
    } else if (data?.content && "whole" in data.content) {
      this.widgets.value = new Map(this.widgets.value).set(id, { ...known, ...data.content });
    } else if (data?.content && "id" in data.content) {
      this.requests.get(id)?.answer(data.content);
    }
  }

  private forget(id: string) {
    this.requests.get(id)?.fail(GONE);
    this.requests.delete(id);
    this.widgets.value = new Map([...this.widgets.value].filter(([each]) => each !== id));
  }

  private forgetAll() {
    for (const id of this.widgets.value.keys()) this.forget(id);
  }
}

/** On the main shell, so that a measurement waits for a running cell instead of racing it. */
function send(kernel: Kernel.IKernelConnection, id: string, data: JSONObject) {
  const message = KernelMessage.createMessage<KernelMessage.ICommMsgMsg<"shell">>({
    msgType: "comm_msg",
    channel: "shell",
    session: kernel.clientId,
    username: kernel.username,
    content: { comm_id: id, data },
  });
  kernel.sendShellMessage(message, false, true);
}

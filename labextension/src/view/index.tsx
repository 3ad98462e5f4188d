/** The inspector, as the widget, the extension and the HTML export all mount it. */

import { batch } from "@preact/signals";
import { render } from "preact";
import { bareContent, Refusal, readSnapshot, type Saved, unpack } from "../report/read";
import type { Content, Evidence } from "../report/types";
import { Contained, Inspector } from "./Inspector";
import { type Host, Store, StoreContext } from "./store";
import styles from "./styles/index.css?inline";
import { followTheme } from "./theme";

function whyUnread(error: unknown): string {
  if (error instanceof Refusal) return error.message;
  return `The report that this output stores is damaged (${error}). Run its cell again.`;
}

export class View {
  readonly store: Store;
  private readonly root: ShadowRoot;
  private readonly stopFollowingTheme: () => void;
  /** What was last asked for. A slower answer to an earlier request is dropped. */
  private wanted: unknown;

  /** With `fill`, it takes all of `parent`'s height; otherwise it sets its own. */
  constructor(
    parent: HTMLElement,
    host: Host,
    private readonly fill = false,
  ) {
    this.store = new Store(host);
    const element = document.createElement("jitlab-inspector");
    element.toggleAttribute("fill", fill);
    // A notebook would take plain keys as commands: "dd" in the filter must not delete the cell.
    element.addEventListener("keydown", (event) => {
      const runsCell = event.key === "Enter" && (event.shiftKey || event.altKey);
      if (!(event.ctrlKey || event.metaKey || runsCell)) event.stopPropagation();
    });
    this.root = element.attachShadow({ mode: "open" });
    parent.replaceChildren(element);
    this.stopFollowingTheme = followTheme(element, this.store.dark);
  }

  /**
   * Show a notebook output's snapshot. `overflow` is the report, if that was too large for it.
   * `whole` is the report with the numbers that the snapshot hides, while its kernel lives.
   */
  async showSnapshot(json: unknown, overflow: string, whole = "") {
    const { packed, title, facts, findings, targets, note, opening } = readSnapshot(json);
    const showSummary = (why: string) => {
      this.wanted = null;
      this.show(bareContent({ findings, targets }, title, facts), why);
    };
    if (!packed && !overflow) return showSummary(note);
    await this.showPacked(whole || packed || overflow, opening).catch((error) =>
      showSummary(whyUnread(error)),
    );
  }

  async showPacked(packed: string, opening: Evidence | null = null) {
    if (packed === this.wanted) return;
    this.wanted = packed;
    const content = await unpack(packed, this.store.host.reread);
    if (packed !== this.wanted) return;
    const first = !this.root.hasChildNodes();
    this.show(content);
    if (first && opening) this.store.showEvidence(opening);
  }

  /** Show the JSON of a saved file, or else why it cannot be shown. */
  async showSaved(saved: Saved | undefined, name: string) {
    this.wanted = saved;
    const show = (content: Content, why = "") => saved === this.wanted && this.show(content, why);
    const refuse = (why: string) => show(bareContent({}, name), why);
    if (!saved) return refuse("This file is not a whole jitlab report.");
    await this.store.host.reread?.(saved, name).then(show, (error) => refuse(error.message));
  }

  dispose() {
    this.wanted = null;
    this.stopFollowingTheme();
    render(null, this.root);
  }

  private show(content: Content, summaryOnly = "") {
    batch(() => {
      this.store.content.value = content;
      this.store.summaryOnly.value = summaryOnly;
    });
    render(
      <StoreContext.Provider value={this.store}>
        <style>{styles}</style>
        <Contained>
          <Inspector fill={this.fill} />
        </Contained>
      </StoreContext.Provider>,
      this.root,
    );
  }
}

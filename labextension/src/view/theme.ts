import type { Signal } from "@preact/signals";

/** Every host names its themes differently, but in all of them a dark one has light text. */
export function followTheme(element: HTMLElement, dark: Signal<boolean>): () => void {
  const look = () => {
    const channels = getComputedStyle(element).color.match(/[\d.]+/g);
    if (channels) dark.value = Number(channels[1]) > 140;
  };
  const attributes = new MutationObserver(look);
  attributes.observe(document.documentElement, { attributes: true });
  attributes.observe(document.body, { attributes: true });
  // A notebook builds an output before it attaches it, and a detached element has no colour.
  const attached = new ResizeObserver(look);
  attached.observe(element);
  const preference = matchMedia("(prefers-color-scheme: dark)");
  preference.addEventListener("change", look);
  look();
  return () => {
    attributes.disconnect();
    attached.disconnect();
    preference.removeEventListener("change", look);
  };
}

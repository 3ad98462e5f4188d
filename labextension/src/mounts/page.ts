/** The mount for the one-file HTML export. */

import { View } from "../view";

const parent = document.getElementById("report") as HTMLElement;
await new View(parent, {}, true).showPacked(parent.dataset.packed as string);

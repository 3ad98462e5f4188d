"""The kernel's part of Apply and Undo. The extension edits the text of the cells."""

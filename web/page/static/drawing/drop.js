// Files that are dropped anywhere on the page, which the browser would otherwise open in its place.

/** `take` is given the drop's DataTransfer, while `view` is shown. */
export function onDrop(view, take) {
  for (const name of ["dragover", "drop"]) {
    addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (name === "drop" && !view.hidden) take(event.dataTransfer);
    });
  }
}

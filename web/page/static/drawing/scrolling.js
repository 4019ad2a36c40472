// Keeping the newest text in view, unless the reader has scrolled up or is pressing something.

export function keepAtEnd(log) {
  let isAtEnd = true;
  let isPressed = false;
  let lastTop = 0;
  const follow = () =>
    requestAnimationFrame(() => isAtEnd && !isPressed && (log.scrollTop = log.scrollHeight));
  log.addEventListener("scroll", () => {
    const isNearEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    isAtEnd = isNearEnd || (isAtEnd && log.scrollTop >= lastTop);
    lastTop = log.scrollTop;
  });
  log.addEventListener("pointerdown", () => (isPressed = true));
  for (const event of ["pointerup", "pointercancel", "keydown"]) {
    addEventListener(event, () => (isPressed = false));
  }
  new MutationObserver(follow).observe(log, { childList: true, characterData: true, subtree: true });
  new ResizeObserver(follow).observe(log);
}

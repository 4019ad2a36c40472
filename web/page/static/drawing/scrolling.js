// Keeping the newest text in view, unless the reader has scrolled up.

export function keepAtEnd(log) {
  let isAtEnd = true;
  let lastTop = 0;
  log.addEventListener("scroll", () => {
    const isNearEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    isAtEnd = isNearEnd || (isAtEnd && log.scrollTop >= lastTop);
    lastTop = log.scrollTop;
  });
  new MutationObserver(() => {
    if (isAtEnd) requestAnimationFrame(() => isAtEnd && (log.scrollTop = log.scrollHeight));
  }).observe(log, { childList: true, subtree: true });
}

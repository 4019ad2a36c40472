// Numbers, times and lists of facts as the page shows them.

/** A line of those facts that are not empty or false. */
export const dotted = (facts) => facts.filter(Boolean).join(" · ");

export const number = (value) => Math.round(value).toLocaleString("en-US");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)} GiB`;
  return `${count < 10 * 2 ** 20 ? Number((count / 2 ** 20).toFixed(1)) : number(count / 2 ** 20)} MiB`;
}

export function time(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 && seconds % 1 ? 2 : 0)} s`;
  return seconds < 5400 ? `${number(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

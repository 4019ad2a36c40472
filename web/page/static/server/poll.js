// Asking a question again and again, while someone can see the answer.

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** It stops when `signal` aborts. A hidden tab asks nothing. */
export async function poll(ask, everyMs, signal) {
  while (!signal?.aborted) {
    if (!document.hidden) await ask();
    await sleep(everyMs);
  }
}

/** Call until it succeeds or is refused. The client outlasts outages, and this a server's faults. */
export async function persist(call, onRetry) {
  for (;;) {
    try {
      return await call();
    } catch (error) {
      if (error.status !== 500) throw error;
      onRetry?.(error);
      await sleep(1000);
    }
  }
}
